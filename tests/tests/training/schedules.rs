//! Learning rates, against PyTorch's schedulers.

use typetorch::optim::Schedule;

use crate::reference::{assert_close, tensors};

#[test]
fn rates_are_pytorchs() {
    let expected = tensors("schedules");
    for (name, schedule) in [
        ("constant", Schedule::constant(0.3)),
        ("linear", Schedule::linear(0.3, 0.03, 12)),
        ("cosine", Schedule::cosine(0.3, 0.01, 19)),
        ("step", Schedule::step(0.3, 0.5, 6)),
        ("warm-up", Schedule::cosine(0.3, 0.0, 14).after_warm_up_from(0.03, 5)),
        ("from-zero", Schedule::linear(0.3, 0.0, 10).after_warm_up(4)),
    ] {
        let rates = Vec::from_iter((0..20).map(|step| schedule.at(step)));
        assert_close(&typetorch::tch::Tensor::from_slice(&rates), &expected[name], 1e-12, name);
    }
    assert_eq!(Schedule::cosine(0.3, 0.01, 19).at(usize::MAX), 0.01);
}
