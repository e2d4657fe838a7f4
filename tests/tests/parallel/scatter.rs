//! Gather undoes scatter.

use typetorch::ErrorKind;
use typetorch::prelude::*;
use typetorch_tests::{devices, devices_but_mps};

use crate::model::{Data, cpus, data};

type Rows<const N: usize, D> = Tensor<S2<N, 2>, f32, D>;

#[test]
fn a_static_batch_splits_in_the_types_and_gathers_back() {
    let x: Rows<10, Cpu> = Tensor::randn(Cpu);
    let shards: (Rows<4, Cpu>, Rows<3, CpuN<1>>, Rows<3, AnyDevice>) =
        x.scatter((Cpu, CpuN::<1>, AnyDevice::Cpu(2))).unwrap();
    assert_eq!(
        (shards.1.to_vec(), shards.2.device()),
        (x.to_vec()[8..14].to_vec(), AnyDevice::Cpu(2))
    );
    let whole: Rows<10, CpuN<3>> = shards.gather(CpuN::<3>).unwrap();
    assert_eq!(whole.to_vec(), x.to_vec());

    let one: Rows<1, Cpu> = Tensor::randn(Cpu);
    let shards: (Rows<1, Cpu>, Rows<0, Cpu>) = one.scatter((Cpu, Cpu)).unwrap();
    assert_eq!(shards.gather(Cpu).unwrap().to_vec(), one.to_vec());
    assert_eq!(x.scatter((CpuN::<1>,)).unwrap().gather(Cpu).unwrap().to_vec(), x.to_vec());
    let eight: Rows<10, Cpu> =
        x.scatter((Cpu, Cpu, Cpu, Cpu, Cpu, Cpu, Cpu, Cpu)).unwrap().gather(Cpu).unwrap();
    assert_eq!(eight.to_vec(), x.to_vec());
}

#[test]
fn a_struct_with_a_static_batch_splits_in_the_types() {
    #[derive(ToDevice)]
    struct Pairs<#[typetorch(batch)] B: Dim, D: Device> {
        by_column: Tensor<(Const<5>, B), f32, D>,
        table: Rows<5, D>,
    }
    let pairs: Pairs<Const<5>, Cpu> =
        Pairs { by_column: Tensor::randn(Cpu), table: Tensor::randn(Cpu) };
    let shards: (Pairs<Const<3>, Cpu>, Pairs<Const<2>, CpuN<1>>) =
        pairs.scatter((Cpu, CpuN::<1>)).unwrap();
    assert_eq!(
        (shards.1.by_column.shape(), shards.1.table.to_vec()),
        (vec![5, 2], pairs.table.to_vec())
    );
    let whole: Pairs<Const<5>, Cpu> = shards.gather(Cpu).unwrap();
    assert_eq!(whole.by_column.to_vec(), pairs.by_column.to_vec());

    let listed: Vec<Pairs<Batch, AnyDevice>> = pairs.scatter(cpus(3)).unwrap();
    assert_eq!(listed.gather(Cpu).unwrap().by_column.to_vec(), pairs.by_column.to_vec());
}

#[test]
fn nine_rows_over_four_devices_give_each_some() {
    let batch = data(0, 9);
    let four: Vec<_> = devices_but_mps().into_iter().rev().cycle().take(4).collect();
    let shards = batch.scatter(&four).unwrap();
    assert_eq!(shards.iter().map(|shard| shard.mask.numel()).collect::<Vec<_>>(), [3, 2, 2, 2]);
    assert_eq!(shards.iter().map(|shard| shard.x.device()).collect::<Vec<_>>(), four);
    let whole: Data<Cpu> = shards.gather(Cpu).unwrap();
    assert_eq!((whole.x.to_vec(), whole.scale), (batch.x.to_vec(), 0.5));
}

#[test]
fn the_batch_axis_need_not_come_first() {
    let x: Tensor<shape![2000, Batch], f32, Cpu> = Tensor::randn_sized([2000, 5], Cpu);
    let shards: (Tensor<shape![2000, Batch], f32, Cpu>, _) = x.scatter((Cpu, CpuN::<1>)).unwrap();
    assert_eq!(shards.1.shape(), [2000, 2]);
    assert_eq!(shards.gather(Cpu).unwrap().to_vec(), x.to_vec());
}

#[derive(ToDevice)]
struct Sample<D: Device> {
    inner: Option<Data<D>>,
    #[typetorch(split)]
    names: Vec<String>,
    #[typetorch(split)]
    labels: tch::Tensor,
    #[typetorch(split)]
    layers: Vec<Tensor>,
    #[typetorch(copy)]
    class_weights: Tensor,
    classes: Vec<String>,
}

fn sample(rows: usize) -> Sample<Cpu> {
    Sample {
        inner: Some(data(0, rows)),
        names: (0..rows).map(|row| row.to_string()).collect(),
        labels: tch::Tensor::arange(rows as i64, tch::kind::INT64_CPU),
        layers: vec![data(1, rows).x.erase()],
        class_weights: data(2, rows).mask.erase(),
        classes: vec!["cat".into(), "dog".into()],
    }
}

#[test]
fn nested_structs_and_per_row_lists_split_at_the_same_rows() {
    let shards = sample(5).scatter((Cpu, CpuN::<1>)).unwrap();
    let last = &shards.1;
    assert_eq!(
        (&last.names[..], Vec::<i64>::try_from(&last.labels).unwrap()),
        (&["3".into(), "4".into()][..], vec![3, 4])
    );
    assert_eq!(
        (last.layers[0].shape(), last.class_weights.numel(), last.classes.len()),
        (vec![2, 3], 5, 2)
    );

    let whole = shards.gather(Cpu).unwrap();
    assert_eq!(
        (&whole.names, &whole.labels, &whole.classes),
        (&sample(5).names, &sample(5).labels, &sample(5).classes)
    );
    assert_eq!(whole.inner.unwrap().x.to_vec(), data(0, 5).x.to_vec());
}

#[test]
fn scatter_and_gather_are_differentiable() {
    for device in devices() {
        let x = Tensor::<S1<5>, f32, Cpu>::ones(Cpu).with_grad();
        let (a, b) = x.scatter((Cpu, device)).unwrap();
        (a * 2.0, b * 3.0).gather(device).unwrap().sum().backward();
        assert_eq!(x.grad().unwrap().to_vec(), [2.0, 2.0, 2.0, 3.0, 3.0]);
    }
}

#[test]
fn a_dynamic_field_must_say_whether_it_is_split() {
    #[derive(ToDevice)]
    struct Unsaid<Labels> {
        data: Data<Cpu>,
        labels: Labels,
    }
    let raw = Unsaid { data: data(0, 4), labels: sample(4).labels }.scatter(cpus(2)).err().unwrap();
    let dynamic = Unsaid { data: data(0, 4), labels: data(0, 4).mask.erase() }
        .scatter(cpus(2))
        .err()
        .unwrap();
    for error in [raw, dynamic] {
        assert!(
            error.path() == Some("labels") && error.to_string().contains("#[typetorch(split)]"),
            "{error}"
        );
    }
}

#[test]
fn a_batch_that_cannot_be_split_says_why() {
    let mut uneven = sample(5);
    uneven.names.pop();
    assert_eq!(
        uneven.scatter(cpus(2)).err().unwrap().to_string(),
        "`names`: it has 4 rows, but `inner.x` has 5"
    );
    assert!(
        crate::model::net(0)
            .scatter(cpus(2))
            .err()
            .unwrap()
            .to_string()
            .contains("nothing in the value has rows")
    );
    assert_eq!(data(0, 4).scatter(cpus(0)).err().unwrap().kind(), ErrorKind::Invalid);
}

#[test]
fn mismatched_shards_are_an_error_with_the_fields_path() {
    type Spoil = fn(&mut Sample<AnyDevice>);
    let cases: [(Spoil, &str); 4] = [
        (|shard| shard.inner = None, "inner.x"),
        (|shard| shard.labels = shard.labels.unsqueeze(1), "labels"),
        (|shard| shard.layers[0] = shard.layers[0].cast::<f32>().erase(), "layers.0"),
        (|shard| shard.class_weights = &shard.class_weights + 1.0, "class_weights"),
    ];
    for (spoil, path) in cases {
        let mut shards = sample(5).scatter(cpus(2)).unwrap();
        spoil(&mut shards[1]);
        assert_eq!(shards.gather(Cpu).err().unwrap().path(), Some(path));
    }
    assert!(Vec::<Data<Cpu>>::new().gather(Cpu).is_err());
}

#[test]
fn a_mark_cannot_split_what_the_type_fixes() {
    #[derive(ToDevice)]
    struct Marked<F> {
        data: Data<Cpu>,
        #[typetorch(split)]
        field: F,
    }
    #[derive(ToDevice)]
    struct Fixed(#[typetorch(split)] Rows<4, Cpu>);

    let fixed = || Fixed(Tensor::ones(Cpu));
    assert_eq!(fixed().scatter((Cpu, Cpu)).err().unwrap().kind(), ErrorKind::Shape);
    assert_eq!((fixed(), fixed()).gather(Cpu).err().unwrap().kind(), ErrorKind::Shape);
    let array = Marked { data: data(0, 2), field: ["a", "b"] };
    assert_eq!(array.scatter((Cpu, Cpu)).err().unwrap().path(), Some("field"));
}

#[test]
fn an_empty_shard_of_a_view_goes_to_every_device() {
    let row = Tensor::<S2<1, 5>, f32, Cpu>::ones(Cpu).narrow(Last, 1, Const::<4>);
    for device in devices() {
        assert_eq!(row.scatter((device, device)).unwrap().gather(Cpu).unwrap().to_vec(), [1.0; 4]);
    }
}
