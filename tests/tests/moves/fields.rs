//! What a field may be.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::{path::PathBuf, rc::Rc, time::Duration};

use typetorch::prelude::*;
use typetorch::{ErrorKind, Leaf, LeafRequest, Result};
use typetorch_tests::devices;

use crate::models::{Head, Vector, names, nudge, raw, values, vector};

#[derive(ToDevice, Replicate, Parameters)]
struct Containers<D: Device> {
    tuple: (Vector<D>, u8, (Vector<D>,)),
    array: [Vector<D>; 1],
    some: Option<Vector<D>>,
    none: Option<Vector<D>>,
    list: Vec<Vec<Vector<D>>>,
    queue: VecDeque<Vector<D>>,
    boxed: Box<Vector<D>>,
    slice: Box<[Vector<D>]>,
    hashed: HashMap<String, Vector<D>>,
    sorted: BTreeMap<u32, Vector<D>>,
    cell: RefCell<Option<Vector<D>>>,
    mutex: Mutex<Vector<D>>,
    lock: RwLock<Vector<D>>,
    once: OnceCell<Vector<D>>,
}

#[test]
fn no_container_leaves_a_tensor_behind() {
    let v = || vector(Cpu);
    let model = Containers {
        tuple: (v(), 7, (v(),)),
        array: [v()],
        some: Some(v()),
        none: None,
        list: vec![vec![], vec![v()]],
        queue: [v()].into(),
        boxed: Box::new(v()),
        slice: Box::new([v()]),
        hashed: [("b".into(), v()), ("a".into(), v())].into(),
        sorted: [(10, v()), (9, v())].into(),
        cell: RefCell::new(Some(v())),
        mutex: Mutex::new(v()),
        lock: RwLock::new(v()),
        once: v().into(),
    };
    let expected = "tuple.0 tuple.2.0 array.0 some list.1.0 queue.0 boxed slice.0 hashed.a hashed.b \
                    sorted.9 sorted.10 cell mutex lock once";
    for device in devices() {
        let moved = model.to_device(device).unwrap();
        assert_eq!(names(&moved).join(" "), expected);
        for ((_, old), (_, new)) in model.named_parameters().iter().zip(moved.named_parameters()) {
            assert_eq!((new.device(), new.as_tch().device()), (device, device.into()));
            assert_eq!(values(old.as_tch()), values(new.as_tch()));
            assert_ne!(old.as_tch().data_ptr(), new.as_tch().data_ptr());
        }
    }
}

#[test]
fn map_keys_are_named_as_their_text_in_a_stable_order() {
    #[derive(Clone, Debug, PartialEq, Eq, Hash)]
    enum Side {
        Encoder,
    }
    let keys = ["10", "9", "a \"b\"", "a\\n", "line\n", "ñe\u{301}"];
    for _ in 0..8 {
        let map: HashMap<_, _> = keys.into_iter().map(|key| (key, vector(Cpu))).collect();
        assert_eq!(names(&map), ["9", "10", "a \"b\"", "a\\n", "line\n", "ñe\u{301}"]);
    }
    assert_eq!(names(&HashMap::from([(Side::Encoder, vector(Cpu))])), ["Encoder"]);
}

#[test]
fn plain_fields_are_copied_and_device_fields_follow() {
    #[derive(ToDevice, Parameters)]
    struct Settings {
        numbers: (u8, i128, usize, f32, bf16, bool, char, ()),
        text: (String, &'static str, Box<str>, PathBuf, Arc<str>),
        merges: HashMap<(u32, u32), Vec<u8>>,
        others: (Duration, std::ops::Range<usize>, HashSet<String>, Cell<u32>, tch::Kind),
        calls: AtomicU64,
        any: AnyDevice,
        #[typetorch(skip)]
        origin: AnyDevice,
        #[typetorch(skip)]
        closure: Arc<dyn Fn() -> u8 + Send + Sync>,
        #[typetorch(skip, unchecked)]
        counter: Rc<Cell<u8>>,
    }
    let settings = Settings {
        numbers: (1, 2, 3, 4.0, bf16::ONE, true, 'x', ()),
        text: ("a".into(), "b", "c".into(), "d".into(), "e".into()),
        merges: [((1, 2), vec![3])].into(),
        others: (Duration::MAX, 1..2, ["f".into()].into(), Cell::new(5), tch::Kind::Half),
        calls: AtomicU64::new(6),
        any: AnyDevice::Cpu(0),
        origin: AnyDevice::Cpu(0),
        closure: Arc::new(|| 7),
        counter: Rc::new(Cell::new(8)),
    };
    let moved = settings.to_device(CpuN::<1>).unwrap();
    assert_eq!((moved.numbers, &moved.text), (settings.numbers, &settings.text));
    assert_eq!((&moved.merges, &moved.others), (&settings.merges, &settings.others));
    assert_eq!(
        (moved.calls.load(Ordering::SeqCst), (moved.closure)(), moved.counter.get()),
        (6, 7, 8)
    );
    assert_eq!((moved.any, moved.origin), (AnyDevice::Cpu(1), AnyDevice::Cpu(0)));
    assert_eq!(moved.device().unwrap(), None);
}

#[test]
fn a_raw_tensor_is_a_dynamic_leaf() {
    #[derive(ToDevice, Parameters)]
    struct Legacy {
        weight: tch::Tensor,
        mask: tch::Tensor,
        unset: tch::Tensor,
    }
    let legacy = Legacy {
        weight: raw(&[2]).set_requires_grad(true),
        mask: raw(&[2]),
        unset: tch::Tensor::new(),
    };
    for device in devices() {
        let moved = legacy.to_device(device).unwrap().to_dtype::<f64>().unwrap();
        assert_eq!(names(&moved), ["weight"]);
        assert_eq!((moved.mask.device(), moved.mask.kind()), (device.into(), tch::Kind::Double));
        assert_eq!(values(&moved.weight), values(&legacy.weight));
        assert!(!moved.unset.defined());
    }
}

#[test]
fn sparse_tensors_stay_sparse_and_are_copied() {
    let sparse = (raw(&[3, 3]).relu().to_sparse_sparse_dim(2),);
    let before = values(&sparse.0.to_dense(None, false));
    for device in devices() {
        let (moved,) = sparse.to_device(device).unwrap();
        assert!(moved.is_sparse());
        assert_eq!(values(&moved.to_dense(None, false)), before);
        nudge(&moved.internal_values(), 1.0);
        assert_eq!(values(&sparse.0.to_dense(None, false)), before);
    }
}

/// A leaf that counts its moves, and refuses `cpu:9`.
#[derive(Debug, PartialEq, ToDevice, Replicate, Parameters)]
#[typetorch(leaf)]
pub struct Foreign {
    pub device: Option<AnyDevice>,
    pub moves: u32,
}

impl Leaf for Foreign {
    fn location(&self) -> Option<AnyDevice> {
        self.device
    }

    fn transfer(&self, request: LeafRequest) -> Result<Self> {
        if request.device == Some(AnyDevice::Cpu(9)) {
            return Err(typetorch::Error::new(ErrorKind::Unavailable, "no room"));
        }
        Ok(Self {
            device: self.device.map(|now| request.device.unwrap_or(now)),
            moves: self.moves + 1,
        })
    }
}

#[test]
fn a_leaf_with_its_own_move_is_respected_inside_containers() {
    let value = (
        vec![Some(Foreign { device: Some(Cpu.into()), moves: 0 })],
        Foreign { device: None, moves: 0 },
    );
    let moved = value.to_device(CpuN::<1>).unwrap();
    assert_eq!(moved.0, [Some(Foreign { device: Some(AnyDevice::Cpu(1)), moves: 1 })]);
    assert_eq!(moved.device().unwrap(), Some(AnyDevice::Cpu(1)));
    assert_eq!(value.to_device(CpuN::<9>).unwrap_err().to_string(), "`0.0`: no room");
}

#[typetorch::boxed]
trait Layer: Send {
    fn bias(&self) -> Tensor;
}

impl<T: Float> Layer for Head<AnyDevice, T> {
    fn bias(&self) -> Tensor {
        self.bias.erase()
    }
}

#[test]
fn boxed_layers_move_and_never_miss_a_cast() {
    #[derive(ToDevice, Replicate, Parameters)]
    struct Sequential {
        layers: Vec<Box<dyn Layer>>,
    }
    let head = || Head::new(AnyDevice::Cpu(0));
    let mut model = Sequential { layers: vec![Box::new(head().to_dtype::<AnyDType>().unwrap())] };
    for device in devices() {
        let moved = model.to_device(device).unwrap().to_dtype::<f16>().unwrap();
        let bias = moved.layers[0].bias();
        assert_eq!((bias.device(), bias.as_tch().kind()), (device, tch::Kind::Half));
        assert_eq!(names(&moved), ["layers.0.weight", "layers.0.bias"]);
    }
    model.layers.push(Box::new(head()));
    let error = model.to_dtype::<f16>().err().unwrap();
    assert_eq!((error.kind(), error.path()), (ErrorKind::DType, Some("layers.1")));
}

#[test]
fn a_frozen_raw_tensor_can_be_unfrozen_after_a_move() {
    let mut layer = ((raw(&[2]).set_requires_grad(true), raw(&[2])),);
    layer.freeze("0").unwrap();
    let mut moved = layer.to_device(CpuN::<1>).unwrap();
    moved.unfreeze("0").unwrap();
    assert_eq!(names(&moved), ["0.0"]);
}
