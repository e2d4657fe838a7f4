//! Saving a selection, under other keys, in another dtype, with metadata, and in shards.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use typetorch::checkpoint::SaveOptions;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::devices_but_mps;

use crate::support::*;

#[test]
fn a_selection_is_written_under_its_new_keys_with_metadata() {
    let (folder, model) = (Folder::new(), net());
    let path = folder.join("part.safetensors");
    let options = SaveOptions::new().only("layers").ignore("**.bias").rename("layers.*", "h.*.fc");
    model.save_with(&path, &options.add_prefix("base").metadata("note", "a \"b\"\n")).unwrap();
    let file = Checkpoint::from_bytes(fs::read(&path).unwrap()).unwrap();
    assert_eq!(keys(&path), ["base.h.0.fc.weight", "base.h.1.fc.weight"]);
    assert_eq!([&file.metadata()["note"], &file.metadata()["format"]], ["a \"b\"\n", "pt"]);
    assert!(
        file.tensor::<S2<3, 2>, f32, _>("base.h.1.fc.weight", HOST)
            .unwrap()
            .equal(&model.layers[1].weight)
    );

    for (options, expected) in [
        (SaveOptions::new().only("layer"), "did you mean `layers`"),
        (SaveOptions::new().strip_prefix("model"), "matches no key"),
        (SaveOptions::new().rename("layers.*", "one"), "two tensors have this path"),
        (SaveOptions::new().metadata("steps", "3"), "the metadata cannot have this key"),
    ] {
        says(model.save_with(&path, &options).unwrap_err(), expected);
    }
    assert_eq!(keys(&path).len(), 2);
}

#[test]
fn a_dtype_applies_to_floats_but_not_to_an_optimizer_and_never_overflows() {
    for device in devices_but_mps() {
        let (folder, mut model) = (Folder::new(), Net::<f32>::new(device));
        let (path, half) = (folder.join("half.safetensors"), SaveOptions::new().dtype::<f16>());
        let mut optimizer = AdamW::new(&model, 1e-3).unwrap();
        model.layers[0].bias.sum().backward();
        optimizer.step(&mut model).unwrap();
        (&model, &optimizer).save_with(&path, &half).unwrap();

        let file = Checkpoint::open(&path).unwrap();
        let dtype = |key| file.tensors().iter().find(|stored| stored.key() == key).unwrap().dtype();
        let found =
            ["0.layers.0.bias", "0.steps", "1.lr", "1.state.layers.0.bias.exp_avg_sq"].map(dtype);
        assert_eq!(found, [Kind::Half, Kind::Int64, Kind::Double, Kind::Float].map(Some));
        let loaded = file.strip_prefix("0").ignore("1").build(net).unwrap();
        assert_eq!(state(&loaded), state(&model.to_dtype::<f16>().unwrap()));

        model.layers[1].bias += 1e5;
        says(model.save_with(&path, &half).unwrap_err(), "`layers.1.bias`: it holds");
    }
}

/// Five tensors of 400 KB with this value. The last is tied to the first.
fn filled(value: i64) -> Vec<tch::Tensor> {
    let mut all =
        Vec::from_iter((0..4).map(|_| tch::Tensor::full([100_000], value, tch::kind::FLOAT_CPU)));
    all.push(all[0].shallow_clone());
    all
}

#[track_caller]
fn value_in(folder: &Folder) -> i64 {
    let mut model = Vec::from_iter(filled(-1).iter().map(tch::Tensor::copy));
    model.load(folder.path()).unwrap();
    let all = tch::Tensor::cat(&model, 0);
    assert!(all.min().equal(&all.max()), "the shards are mixed");
    all.int64_value(&[0])
}

fn in_shards(limit: u64) -> SaveOptions {
    SaveOptions::new().max_shard_size(limit)
}

#[test]
fn shards_keep_to_their_size_and_replace_whatever_checkpoint_was_there() {
    let folder = Folder::new();
    folder.save(&filled(0));
    folder.write("model-notes-of-today.safetensors.txt", "kept");
    for (value, limit, count) in
        [(1, 801_000, 2), (2, 801_000, 2), (3, 800_000, 4), (4, 0, 4), (5, u64::MAX, 1)]
    {
        filled(value).save_with(folder.path(), &in_shards(limit)).unwrap();
        assert_eq!((value_in(&folder), folder.names().len()), (value, count + 2));
        let size = |name: &String| fs::metadata(folder.join(name)).unwrap().len();
        assert!(folder.names().iter().all(|name| size(name) <= limit.max(401_000)));
    }
    assert_eq!(folder.names()[0], "model-00001-of-00001.safetensors");
}

#[test]
fn a_save_that_is_killed_before_it_removes_the_whole_file_leaves_that() {
    let folder = Folder::new();
    let (whole, kept) = (folder.save(&filled(0)), folder.join("kept"));
    fs::hard_link(&whole, &kept).unwrap();
    filled(1).save_with(folder.path(), &in_shards(0)).unwrap();
    fs::rename(&kept, &whole).unwrap();
    assert_eq!(value_in(&folder), 0);
}

#[test]
fn a_killed_save_leaves_the_old_shards_or_the_new() {
    if let Some(path) = child_path() {
        return (1..10_000)
            .for_each(|value| filled(value).save_with(&path, &in_shards(0)).unwrap());
    }
    let folder = Folder::new();
    for delay in [0, 1, 3, 7, 15, 40] {
        filled(0).save_with(folder.path(), &in_shards(0)).unwrap();
        let tidy = folder.names();
        assert_eq!(tidy.iter().filter(|name| name.contains("-of-")).count(), 4);
        let mut saver = child(folder.path(), "").stdout(Stdio::null()).spawn().unwrap();
        while folder.names() == tidy {
            assert!(saver.try_wait().unwrap().is_none());
            thread::sleep(Duration::from_micros(200));
        }
        thread::sleep(Duration::from_millis(delay));
        saver.kill().and_then(|()| saver.wait()).unwrap();
        assert!(value_in(&folder) >= 0);
    }
}
