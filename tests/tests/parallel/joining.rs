//! A scatter guesses no axis, and a gather drops no shard's value.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use typetorch::nn::Dropout;
use typetorch::prelude::*;
use typetorch::{ErrorKind, Items, Result};

use crate::model::cpus;

type Column<D> = Tensor<(Batch,), f32, D>;

fn rows(count: i64) -> Column<Cpu> {
    Tensor::arange_over(0..count, Cpu)
}

#[track_caller]
fn refused<T>(result: Result<T>, path: &str, cause: &str) {
    let error = result.err().expect("it is refused");
    assert_eq!((error.kind(), error.path().unwrap_or_default()), (ErrorKind::Shape, path));
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn a_list_of_images_is_split_by_item_or_not_at_all() -> Result<()> {
    let image = |side| Tensor::<shape![3, Dyn, Dyn], f32, _>::ones_sized([3, side, side], Cpu);
    let images: Vec<_> = (1..=4).map(image).collect();
    refused(images.scatter(cpus(2)), "0", "`Items`");
    refused(vec![tch::Tensor::ones([3, 2], tch::kind::FLOAT_CPU)].scatter(cpus(2)), "0", "`Items`");
    #[derive(ToDevice)]
    struct Labelled<D: Device>(#[typetorch(split)] Vec<Tensor>, Column<D>);
    let three = Labelled((1..=3).map(|side| image(side).erase()).collect(), rows(3));
    refused(three.scatter(cpus(2)), "0.0", "`Items`");
    assert_eq!(vec![rows(3), rows(3)].scatter(cpus(2))?[1][1].to_vec(), [2.0]);

    let mut parallel = DataParallel::new(Dropout::new(0.0), cpus(3))?;
    let sums = parallel.infer(&Items(images), |device, _, images| {
        let sums: Vec<f32> = images.iter().map(|image| image.sum().item()).collect();
        Ok(Column::<Cpu>::from_tch(tch::Tensor::from_slice(&sums))?.to_device(device)?)
    })?;
    assert_eq!(sums.to_vec(), [3.0, 12.0, 27.0, 48.0]);
    Ok(())
}

#[test]
fn a_result_without_rows_is_refused_even_if_the_replicas_agree() -> Result<()> {
    #[derive(ToDevice)]
    struct Labelled<D: Device> {
        x: Column<D>,
        #[typetorch(copy)]
        unit: String,
    }
    for replicas in [1, 2] {
        let mut parallel = DataParallel::new(Dropout::new(0.0), cpus(replicas))?;
        let counted = parallel.infer_any(&rows(10), |_, _, x| Ok((x.numel(), x.erase_device())));
        refused(counted, "0", "no rows");
        refused(parallel.infer(&rows(10), |_, _, x| Ok(x.ones_like().sum())), "", "no rows");
        let labelled = parallel
            .infer_any(&rows(10), |_, _, x| Ok(Labelled { x, unit: "m".into() }.erase_device()))?;
        assert_eq!((labelled.x.numel(), &*labelled.unit), (10, "m"));
    }
    Ok(())
}

#[test]
fn shards_that_differ_in_plain_data_are_refused() {
    #[derive(ToDevice)]
    enum Phase {
        Early,
        Late,
    }
    #[derive(ToDevice)]
    struct Shard<D: Device> {
        x: Column<D>,
        count: usize,
        phase: Phase,
        note: Option<String>,
        tags: HashSet<u8>,
        scores: HashMap<u8, f32>,
    }
    let shard = || Shard {
        x: rows(2),
        count: 2,
        phase: Phase::Early,
        note: None,
        tags: (0..20).collect(),
        scores: (0..20).map(|key| (key, f32::NAN)).collect(),
    };
    assert_eq!(vec![shard(), shard()].gather(Cpu).unwrap().x.numel(), 4);
    for (other, path, cause) in [
        (Shard { count: 3, ..shard() }, "count", "2 in shard 0 and 3 in shard 1"),
        (Shard { phase: Phase::Late, ..shard() }, "phase", "Early in shard 0 and Late"),
        (Shard { note: Some("a".into()), ..shard() }, "note", "only one"),
        (Shard { tags: HashSet::new(), ..shard() }, "tags", "{} in shard 1"),
        (Shard { scores: HashMap::new(), ..shard() }, "scores.0", "only one"),
    ] {
        refused(vec![shard(), other].gather(Cpu), path, cause);
    }
}

#[test]
fn a_skipped_field_must_be_the_same_in_all_shards() -> Result<()> {
    #[derive(Clone)]
    struct Hidden(u8);

    #[derive(ToDevice)]
    struct Marked<D: Device> {
        x: Column<D>,
        #[typetorch(skip)]
        shown: std::net::Ipv4Addr,
        #[typetorch(skip)]
        function: Arc<dyn Fn() -> u8 + Send + Sync>,
        #[typetorch(skip, copy)]
        hidden: Hidden,
    }

    #[derive(ToDevice)]
    struct Unmarked<D: Device>(Column<D>, #[typetorch(skip)] Hidden);

    let (shown, function) = ([127, 0, 0, 1].into(), Arc::new(|| 1));
    let mut shards = Marked { x: rows(4), shown, function, hidden: Hidden(7) }.scatter(cpus(2))?;
    let whole = shards.gather(Cpu)?;
    assert_eq!((whole.shown, (whole.function)(), whole.hidden.0), (shown, 1, 7));
    shards[1].function = Arc::new(|| 2);
    refused(shards.gather(Cpu), "function", "in shard 1");
    shards[1].shown = [127, 0, 0, 2].into();
    refused(shards.gather(Cpu), "shown", "127.0.0.1 in shard 0 and 127.0.0.2 in shard 1");

    let error = Unmarked(rows(4), Hidden(7)).scatter(cpus(2))?.gather(Cpu).err().unwrap();
    assert!(error.to_string().starts_with("`1`: a gather cannot tell"), "{error}");
    Ok(())
}
