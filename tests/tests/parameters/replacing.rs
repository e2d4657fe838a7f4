//! Mapping and replacing parameters.

use typetorch::ErrorKind;
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::model::{Net, net, paths, raw, values};

#[test]
fn a_map_meets_a_tie_once_and_keeps_ties_views_and_freezing() {
    for device in devices_but_mps() {
        let model = Net::new(1, device);
        let mut model = (model.blocks[0].weight.t(), model);
        model.freeze("**.bias").unwrap();
        let doubled = |tensor: &tch::Tensor| values(&(tensor * 2));
        let expected = (doubled(model.0.as_tch()), doubled(model.1.head.as_tch()));
        model.map_parameters(|_, tensor| tensor * 2.0).unwrap();
        assert_eq!((values(model.0.as_tch()), values(model.1.head.as_tch())), expected);
        assert_eq!(paths(&model, Parameter::is_frozen), ["1.blocks.0.bias"]);
        assert_eq!(values(model.1.blocks[0].scale.as_tch()), [1.0; 2]);
        model.1.backward();
        assert!(model.1.embed.grad().is_some());
    }
}

#[test]
fn replacing_copies_so_that_two_models_stay_independent() {
    let (mut source, mut target) = (net(2), net(2));
    let flat: Vec<_> = source.flatten_parameters().iter().map(|p| p.detach()).collect();
    let expected = values(source.blocks[1].bias.as_tch());
    target.replace_parameters(&flat).unwrap();
    source.map_parameters(|_, tensor| tensor.zeros_like()).unwrap();
    assert_eq!(values(target.blocks[1].bias.as_tch()), expected);
}

#[test]
fn parameters_can_be_swapped_with_each_other_or_left_as_they_are() {
    let mut model = [1.0, 2.0, 3.0].map(|value| raw(&[value], true));
    let reversed: Vec<_> = model.flatten_parameters().iter().rev().map(|p| p.detach()).collect();
    model.replace_parameters(&reversed).unwrap();
    assert_eq!(model.each_ref().map(values), [[3.0], [2.0], [1.0]]);
}

#[test]
fn a_value_that_does_not_fit_is_named_and_nothing_changes() {
    let mut model = net(1);
    let before = values(model.embed.as_tch());
    type Change = fn(&Tensor) -> Tensor;
    let changes: [(Change, _); 3] = [
        (|t| Tensor::from_tch(t.as_tch().narrow(0, 0, 1)).unwrap(), ErrorKind::Shape),
        (|t| t.cast::<f64>().erase_dtype(), ErrorKind::DType),
        (|t| t.to_device(AnyDevice::Cpu(1)).unwrap(), ErrorKind::Device),
    ];
    for (change, kind) in changes {
        let map = |path: &str, t: &Tensor| {
            if path.ends_with("bias") { change(t) } else { t.zeros_like() }
        };
        let error = model.map_parameters(map).unwrap_err();
        assert_eq!((error.kind(), error.path()), (kind, Some("blocks.0.bias")));
    }
    assert!(model.replace_parameters(&[]).unwrap_err().to_string().contains("expected 3 tensors"));
    assert_eq!(values(model.embed.as_tch()), before);
}
