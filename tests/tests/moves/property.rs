//! The promises, over random trees with random ties and views, and with failures part-way.

use std::collections::HashMap;
use std::sync::Mutex;

use proptest::prelude::*;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::{devices_but_mps, seeded};

use crate::fields::Foreign;
use crate::models::{is_one_parameter, values};

#[derive(Debug, ToDevice, Replicate, Parameters)]
enum Tree<D: Device> {
    Parameter(Parameter<AnyShape, AnyDType, D>),
    Buffer(Tensor<AnyShape, AnyDType, D>),
    Raw(tch::Tensor),
    List(Vec<Self>),
    Map(HashMap<usize, Self>),
    Locked { inner: Box<Mutex<Self>> },
}

/// A leaf, as a recipe over a few shared 6 by 8 matrices.
#[derive(Clone, Debug)]
struct Recipe {
    matrix: usize,
    /// Start, length and step, along each axis.
    cuts: [(i64, i64, i64); 2],
    turned: bool,
    role: u8,
    /// A second handle on an earlier leaf instead.
    tie: Option<usize>,
}

fn recipes() -> impl Strategy<Value = Vec<Recipe>> {
    let cut = || prop_oneof![Just((0, 8, 1)), (0..6i64, 0..5i64, 1..3i64)];
    let recipe =
        (0..3usize, [cut(), cut()], any::<bool>(), 0..4u8, prop::option::weighted(0.2, 0..99usize));
    prop::collection::vec(
        recipe.prop_map(|(matrix, cuts, turned, role, tie)| Recipe {
            matrix,
            cuts,
            turned,
            role,
            tie,
        }),
        1..10,
    )
}

/// The leaves. Each element of the matrices has a value of its own.
fn leaves(recipes: &[Recipe]) -> Vec<(u8, tch::Tensor)> {
    let matrices = [0, 48, 96].map(|start| {
        tch::Tensor::arange_start(start, start + 48, tch::kind::FLOAT_CPU).view([6, 8])
    });
    let mut leaves: Vec<(u8, tch::Tensor)> = Vec::new();
    for Recipe { matrix, cuts, turned, role, tie } in recipes {
        if let Some((role, earlier)) = tie.and_then(|tie| leaves.get(tie % leaves.len().max(1))) {
            leaves.push((*role, earlier.shallow_clone()));
            continue;
        }
        let cut = |view: tch::Tensor, (axis, &(start, length, step))| {
            view.slice(axis, start, start + length, step)
        };
        let view = (0..).zip(cuts).fold(matrices[*matrix].shallow_clone(), cut);
        let leaf = if *turned { view.tr() } else { view }.detach().set_requires_grad(*role < 2);
        if *role == 1 {
            (&leaf * 3.0).sum(None).backward();
        }
        leaves.push((*role, leaf));
    }
    leaves
}

fn grow(leaves: &[(u8, tch::Tensor)], forks: &mut impl Iterator<Item = usize>) -> Tree<Cpu> {
    let fork = forks.next().unwrap_or(0);
    if let [(role, leaf)] = leaves {
        let typed = || Tensor::from_tch(leaf.shallow_clone()).unwrap();
        return match role {
            0 | 1 if fork.is_multiple_of(2) => {
                let (_, parameter) = leaf.named_parameters().remove(0);
                Tree::Parameter(parameter.narrow_device(Cpu).unwrap())
            }
            2 => Tree::Buffer(typed()),
            _ => Tree::Raw(leaf.shallow_clone()),
        };
    }
    let (left, right) = leaves.split_at(1 + fork % (leaves.len() - 1));
    let halves = vec![grow(left, forks), grow(right, forks)];
    match fork % 3 {
        0 => Tree::List(halves),
        1 => Tree::Map(halves.into_iter().enumerate().collect()),
        _ => Tree::Locked { inner: Box::new(Mutex::new(Tree::List(halves))) },
    }
}

/// The leaves in their first order, found without the library's walk.
fn flatten<D: Device>(tree: &Tree<D>) -> Vec<tch::Tensor> {
    match tree {
        Tree::Parameter(leaf) => vec![leaf.as_tch().shallow_clone()],
        Tree::Buffer(leaf) => vec![leaf.as_tch().shallow_clone()],
        Tree::Raw(leaf) => vec![leaf.shallow_clone()],
        Tree::List(trees) => trees.iter().flat_map(flatten).collect(),
        Tree::Map(trees) => (0..trees.len()).flat_map(|key| flatten(&trees[&key])).collect(),
        Tree::Locked { inner } => flatten(&inner.lock().unwrap()),
    }
}

/// Everything that a user could see of the leaves.
fn state(leaves: &[tch::Tensor]) -> Vec<impl PartialEq + std::fmt::Debug + use<>> {
    let state = |leaf: &tch::Tensor| {
        let gradient =
            Some(leaf.grad()).filter(tch::Tensor::defined).map(|gradient| values(&gradient));
        let ties: Vec<_> = leaves.iter().map(|other| is_one_parameter(leaf, other)).collect();
        (leaf.size(), values(leaf), leaf.requires_grad(), leaf.is_leaf(), gradient, ties)
    };
    leaves.iter().map(state).collect()
}

proptest! {
    #![proptest_config(seeded(192))]

    #[test]
    fn moves_keep_their_promises(
        recipes in recipes(),
        forks in prop::collection::vec(0..60usize, 20),
        device in prop::sample::select(devices_but_mps()),
        cast: bool,
    ) {
        let tree = grow(&leaves(&recipes), &mut forks.into_iter());
        let old = flatten(&tree);
        let before = state(&old);

        let mut moved = tree.replicate([device, device]).unwrap().remove(1);
        if cast {
            moved = moved.to_dtype::<f64>().unwrap();
        }
        let new = flatten(&moved);
        prop_assert_eq!(&state(&new), &before);
        let kind = if cast { Kind::Double } else { Kind::Float };
        prop_assert!(new.iter().all(|leaf| leaf.device() == device.into() && leaf.kind() == kind));

        // A write to a copy shows in just the copies that it would show in among the originals,
        // and never on the other side.
        for (index, (old_leaf, new_leaf)) in old.iter().zip(&new).enumerate() {
            let untouched = state(&old);
            let _ = new_leaf.detach().fill_(-(index as f64));
            prop_assert_eq!(state(&old), untouched);
            let _ = old_leaf.detach().fill_(-(index as f64));
            prop_assert_eq!(state(&old), state(&new));
        }
    }

    #[test]
    fn a_failure_part_way_changes_nothing(
        recipes in recipes(),
        forks in prop::collection::vec(0..60usize, 20),
        stage in 0..3,
    ) {
        #[derive(Debug, ToDevice)]
        struct Trap<D: Device>(Tree<D>, Option<Foreign>, Option<(Tree<D>, Tree<Cpu>)>, Option<tch::Tensor>, Tree<D>);

        let mut forks = forks.into_iter();
        let (first, last) = (grow(&leaves(&recipes), &mut forks), grow(&leaves(&recipes), &mut forks));
        let shared = tch::Tensor::ones([2], tch::kind::FLOAT_CPU);
        let handle = || Tree::Buffer(Tensor::from_tch(shared.shallow_clone()).unwrap());
        // Fails while rebuilding, while planning, or after most tensors have been copied.
        let trap = Trap(
            first,
            (stage == 0).then_some(Foreign { device: Some(Cpu.into()), moves: 0 }),
            (stage == 1).then(|| (handle(), handle())),
            (stage == 2).then(|| shared.to_mkldnn()),
            last,
        );
        let all = |trap: &Trap<Cpu>| flatten(&trap.0).into_iter().chain(flatten(&trap.4)).collect::<Vec<_>>();
        let addresses = |trap: &Trap<Cpu>| all(trap).iter().map(|leaf| (leaf.data_ptr(), leaf.kind())).collect::<Vec<_>>();
        let before = (state(&all(&trap)), addresses(&trap));

        let trap = if stage == 2 {
            let error = trap.to_dtype::<f64>().unwrap_err();
            prop_assert_eq!(error.path(), Some("3"));
            trap
        } else {
            trap.into_device(CpuN::<9>).unwrap_err().into_value()
        };
        prop_assert_eq!((state(&all(&trap)), addresses(&trap)), before);
    }
}
