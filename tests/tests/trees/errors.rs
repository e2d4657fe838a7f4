//! A program can read from an error what it needs to handle it.

use std::{collections::BTreeMap, error::Error as _, io, num::ParseIntError};

use typetorch::prelude::*;
use typetorch::{Error, ErrorKind, Result};

use crate::model::*;

fn source<T: std::error::Error + 'static>(error: &Error) -> &T {
    error.source().and_then(|source| source.downcast_ref()).expect("it has that source")
}

#[test]
fn a_failed_save_or_load_leads_to_the_io_error() {
    let folder = tempfile::tempdir().unwrap();
    let (mut net, path) = (net(1.0, Cpu), folder.path().join("absent/model.safetensors"));
    for error in [net.save(&path).unwrap_err(), net.load(&path).unwrap_err()] {
        assert_eq!(
            (error.kind(), source::<io::Error>(&error).kind()),
            (ErrorKind::Io, io::ErrorKind::NotFound)
        );
    }
}

#[test]
fn a_load_that_does_not_fit_lists_its_keys() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let named = |keys: [&'static str; 2], len| {
        BTreeMap::from(keys.map(|key| (key, tch::Tensor::ones([len], tch::kind::FLOAT_CPU))))
    };
    named(["both", "file"], 1).save(&path).unwrap();
    let error = named(["both", "model"], 2).load(&path).unwrap_err();
    assert_eq!(
        [error.missing_keys(), error.unexpected_keys(), error.mismatched_keys()],
        [["model"], ["file"], ["both"]]
    );

    let shared = Shared::new(net(1.0, Cpu).body.weight).unwrap();
    let mut handles = vec![shared.instance().unwrap().tied()];
    handles.save(&path).unwrap();
    assert!(
        refused(handles.load(&path), ErrorKind::Invalid, "0")
            .to_string()
            .starts_with("cannot load")
    );
}

#[test]
fn devices_that_disagree_are_given() {
    let [zero, one] = [0, 1].map(AnyDevice::Cpu);
    let (here, there) = (net(1.0, zero), net(1.0, one));
    let errors = [
        here.body.weight.try_matmul(&there.body.weight).map(drop).unwrap_err(),
        there.cache.narrow_type::<S1<1>, f32, Cpu>().map(drop).unwrap_err(),
        net(1.0, one).narrow_device(Cpu).map(drop).unwrap_err().into(),
        (here, there).device().unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.devices()), [Some([zero, one]); 4]);
}

#[test]
fn a_gradient_that_is_not_finite_has_its_own_kind() {
    let mut net = net(1.0, Cpu);
    (net.norm.bias.sum() * f64::INFINITY).backward();
    let error = refused(net.clip_gradient_norm(1.0), ErrorKind::NonFinite, "norm.bias");
    assert_eq!((error.gradient_norm(), error.devices()), (Some(f64::INFINITY), None));
}

#[test]
fn a_replicas_error_keeps_its_source_and_its_path() -> Result<()> {
    let mut parallel = DataParallel::new(net(1.0, Cpu), [0, 1].map(AnyDevice::Cpu))?;
    let x = Tensor::<(Batch,), f32, _>::arange_over(0..2, Cpu);
    let own = parallel.infer(&x, |_, _, x| Ok(x * "one".parse::<i64>()?));
    assert_eq!(
        source::<ParseIntError>(&refused(own, ErrorKind::Replica, "")),
        &"one".parse::<i64>().unwrap_err()
    );

    let ours = parallel
        .infer(&x, |_, net, x| Ok(net.map_tensors(|_, tensor| tensor.sum().erase()).map(|_| x)?));
    let error = refused(ours, ErrorKind::Shape, "body.weight");
    assert!(error.to_string().starts_with("replica 0, on cpu, failed: `body.weight`: "), "{error}");
    assert_eq!(source::<Error>(&error).path(), Some("body.weight"));
    Ok(())
}
