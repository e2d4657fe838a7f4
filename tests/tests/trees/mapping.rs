//! A map gives an independent tree with the same ties.

use typetorch::prelude::*;
use typetorch::{ErrorKind, Result};
use typetorch_tests::devices_but_mps;

use crate::model::*;

#[test]
fn each_tensor_is_mapped_once_and_ties_and_views_stay() -> Result<()> {
    for device in devices_but_mps() {
        let (mut net, mut seen) = (net(3.0, device), Vec::new());
        net.freeze("head.bias")?;
        let mapped = net.map_tensors(|path, tensor| {
            seen.push(path.to_owned());
            tensor + 1
        })?;
        assert!(seen.len() == 8 && seen.contains(&"norm.num_batches_tracked".into()), "{seen:?}");
        assert_eq!(firsts(&mapped), [4., 4., 4., 4., 1., 2., 1., 4., 4., 4., 1.]);
        assert_eq!((structure(&mapped), mapped.trainable_count()), (structure(&net), 10));

        mapped.transposed.sum().backward();
        assert_eq!(mapped.head.weight.grad().unwrap().to_vec(), [1.0; 4]);
        assert!(net.body.weight.grad().is_none() && firsts(&net)[0] == 3.0);
    }
    Ok(())
}

#[test]
fn the_result_shares_no_memory_with_the_source_or_within_itself() -> Result<()> {
    let net = net(3.0, Cpu);
    let before = firsts(&net);
    net.map_tensors(|_, tensor| tensor.detach())?.zip_tensors(&net, |_, own, _| *own *= 0)?;
    assert_eq!(firsts(&net), before);

    let one = Tensor::<S1<2>, f32, _>::ones(Cpu);
    let mut pair = [(); 2].map(|()| Parameter::new(one.zeros_like()));
    pair = pair.map_tensors(|_, _| one.detach().erase())?;
    pair[0] += 1;
    assert_eq!((firsts(&pair), one.to_array()), (vec![2.0, 1.0], [1.0; 2]));
    Ok(())
}

#[test]
fn a_result_may_differ_only_where_the_type_is_dynamic() -> Result<()> {
    let typed = vec![Parameter::new(Tensor::<S1<2>, f32, _>::ones(Cpu))];
    refused(typed.map_tensors(|_, tensor| tensor.sum().erase()), ErrorKind::Shape, "0");
    refused(typed.map_tensors(|_, tensor| tensor.cast::<f64>().erase()), ErrorKind::DType, "0");
    let elsewhere = typed.map_tensors(|_, tensor| tensor.to_device(AnyDevice::Cpu(1)).unwrap());
    assert_eq!(
        refused(elsewhere, ErrorKind::Device, "0").devices(),
        Some([0, 1].map(AnyDevice::Cpu))
    );

    let dynamic =
        typed.flatten_parameters().map_tensors(|_, tensor| tensor.sum().cast::<f64>().erase())?;
    assert_eq!(
        (firsts(&dynamic), dynamic[0].dtype(), dynamic.trainable_count()),
        (vec![2.0], tch::Kind::Double, 1)
    );
    Ok(())
}

#[test]
fn a_raw_weight_that_was_frozen_is_still_a_parameter() -> Result<()> {
    let mut raw = vec![tch::Tensor::from(1.0).set_requires_grad(true), tch::Tensor::from(2.0)];
    raw.freeze("")?;
    let mapped = raw.map_tensors(|_, tensor| tensor * 2)?;
    assert_eq!(
        [raw.parameter_count(), mapped.parameter_count(), mapped.trainable_count()],
        [1, 1, 0]
    );

    let shared = Shared::new(mapped)?;
    let [a, b] = [shared.instance()?, shared.instance()?];
    assert_eq!(a.parameter_count(), 1);
    assert!(a[0].data_ptr() == b[0].data_ptr() && a[1].data_ptr() != b[1].data_ptr());
    Ok(())
}
