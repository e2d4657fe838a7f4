//! A call that cannot be carried out says why, and changes nothing.

use std::cell::RefCell;
use std::sync::Mutex;

use typetorch::ErrorKind;
use typetorch::prelude::*;

use crate::models::{Head, Vector, values, vector};

#[test]
fn a_missing_device_or_an_index_out_of_range_is_an_error() {
    let head = Head::new(Cpu);
    let errors = [
        (head.to_device(Cuda::<99>).unwrap_err(), "cuda:99 is not available"),
        (head.replicate((CpuN::<1>, Cuda::<99>)).unwrap_err(), "cuda:99 is not available"),
        (head.convert::<Head<Cuda<99>>>().unwrap_err(), "cuda:99 is not available"),
        (head.to_device(Cuda::<256>).unwrap_err(), "out of range"),
        (head.to_device(AnyDevice::Cpu(256)).unwrap_err(), "out of range"),
    ];
    for (error, cause) in errors {
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn a_failed_into_device_hands_the_value_back_and_converts_to_anyhow() {
    fn attempt(head: Head<Cpu>) -> anyhow::Result<Head<Cuda<99>>> {
        Ok(head.into_device(Cuda::<99>)?)
    }
    let head = Head::new(Cpu);
    let before = values(head.weight.as_tch());
    let head = head.into_device(Cuda::<99>).unwrap_err().into_value();
    assert_eq!(values(head.weight.as_tch()), before);
    assert!(attempt(head).unwrap_err().to_string().contains("cuda:99"));
}

#[test]
fn no_call_quietly_does_nothing() {
    #[derive(Debug, ToDevice)]
    struct Pinned(Vector<Cpu, f32>);

    let pinned = Pinned(vector(Cpu));
    let errors = [
        (pinned.to_device(CpuN::<1>).unwrap_err(), "`D: Device`"),
        (pinned.to_dtype::<f16>().unwrap_err(), "`T: Float`"),
        (Head::new(Cpu).replace_device(CpuN::<2>, CpuN::<1>).unwrap_err(), "`devices()`"),
    ];
    for (error, fix) in errors {
        assert!(error.kind() == ErrorKind::Pinned && error.to_string().contains(fix), "{error}");
    }
    assert!(pinned.to_device(Cpu).is_ok() && pinned.to_dtype::<f32>().is_ok());
}

#[test]
fn a_held_cell_or_lock_is_an_error_and_a_poisoned_one_is_not() {
    let cache = (RefCell::new(vector(Cpu)), Mutex::new(vector(Cpu)));
    let borrow = cache.0.borrow_mut();
    assert_eq!(cache.to_device(CpuN::<1>).unwrap_err().path(), Some("0"));
    drop(borrow);

    let guard = cache.1.lock().unwrap();
    assert_eq!(cache.to_device(CpuN::<1>).unwrap_err().path(), Some("1"));
    drop(guard);

    let lock = &cache.1;
    let poison = || {
        let _guard = lock.lock();
        panic!("while locked");
    };
    assert!(std::panic::catch_unwind(poison).is_err());
    assert!(lock.is_poisoned() && cache.to_device(CpuN::<1>).is_ok());
}

#[test]
fn deep_nesting_works_up_to_its_limit_and_is_refused_beyond() {
    #[derive(ToDevice, Parameters)]
    struct Chain<D: Device>(Vector<D>, Option<Box<Self>>);

    let chain = |length| {
        (1..length)
            .fold(Chain(vector(Cpu), None), |rest, _| Chain(vector(Cpu), Some(Box::new(rest))))
    };
    assert_eq!(chain(512).to_device(CpuN::<1>).unwrap().named_parameters().len(), 512);
    let error = chain(2000).to_device(CpuN::<1>).err().unwrap();
    assert!(error.to_string().contains("more than 512 levels"), "{error}");
}
