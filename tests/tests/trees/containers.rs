//! Other crates' collections, and one's own.

use indexmap::IndexMap;
use smallvec::SmallVec;
use typetorch::nn::Linear;
use typetorch::prelude::*;
use typetorch::tree::{Container, Key};
use typetorch::{ErrorKind, Result};

use crate::model::*;

/// Names its items itself, and may repeat a name.
struct Labelled<T>(Vec<(&'static str, T)>);

#[typetorch::container]
impl<T> Container for Labelled<T> {
    type Item = T;
    type With<U> = Labelled<U>;
    const SORTED: bool = false;

    fn items(&self) -> impl ExactSizeIterator<Item = (Key<'_>, &T)> {
        Key::named(self.0.iter().map(|(name, item)| (name, item)))
    }

    fn items_mut(&mut self) -> impl ExactSizeIterator<Item = (Key<'_>, &mut T)> {
        Key::named(self.0.iter_mut().map(|(name, item)| (&*name, item)))
    }

    fn with_items<U>(&self, items: impl Iterator<Item = U>) -> Labelled<U> {
        Labelled(self.0.iter().map(|pair| pair.0).zip(items).collect())
    }
}

#[derive(ToDevice, Replicate, Parameters)]
struct Model<D: Device, T: Float> {
    heads: IndexMap<String, Linear<1, 1, D, T>>,
    few: SmallVec<Parameter<S2<1, 1>, T, D>, 2>,
    own: Labelled<Tensor<(Batch,), T, D>>,
}

#[test]
fn they_keep_their_order_names_and_ties_in_every_call() -> Result<()> {
    let heads = IndexMap::from(["z", "a"].map(|name| (name.to_owned(), Linear::without_bias(Cpu))));
    let own = Labelled(vec![
        ("y", Tensor::arange_over(0..4, Cpu)),
        ("x", Tensor::arange_over(4..8, Cpu)),
    ]);
    let model: Model<Cpu, f32> = Model { few: [heads["a"].weight.tied()].into(), heads, own };
    let paths = [
        ("heads.z.weight", None),
        ("heads.a.weight", None),
        ("few.0", Some(1)),
        ("own.y", None),
        ("own.x", None),
    ];
    assert_eq!(structure(&model), paths.map(|(path, tie)| (path.to_owned(), tie, None)));

    let (_, copy): (_, Model<CpuN<2>, f64>) =
        model.to_dtype::<f64>()?.replicate((Cpu, CpuN::<2>))?;
    assert_eq!((structure(&copy), firsts(&copy)), (structure(&model), firsts(&model)));
    let shards = model.own.scatter((Cpu, CpuN::<1>))?;
    assert_eq!((firsts(&shards.1), firsts(&shards.gather(Cpu)?)), (vec![2.0, 6.0], vec![0.0, 4.0]));
    Ok(())
}

#[test]
fn a_repeated_key_is_refused() {
    let twice = (Labelled(vec![("a", tch::Tensor::from(1.0)), ("a", tch::Tensor::from(2.0))]),);
    refused(twice.to_device(Cpu), ErrorKind::Invalid, "0");
}
