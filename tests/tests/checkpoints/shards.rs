//! Indexes and folders.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};
use typetorch::prelude::*;
use typetorch_tests::commands::succeed;

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";

fn sharded(weight_map: Value) -> Folder {
    let folder = Folder::new();
    named(&[("a", &[1.0]), ("c", &[3.0])]).save(folder.join("1.safetensors")).unwrap();
    named(&[("b", &[2.0])]).save(folder.join("2.safetensors")).unwrap();
    let index = json!({"metadata": {"total_size": 12}, "weight_map": weight_map});
    folder.write(INDEX, format!("{index:#}"));
    folder
}

fn with_b_in(shard: &str) -> Folder {
    sharded(json!({"a": "1.safetensors", "b": shard, "c": "./1.safetensors"}))
}

fn model() -> Named {
    named(&[("a", &[0.0]), ("b", &[0.0]), ("c", &[0.0])])
}

#[track_caller]
fn loads(path: impl AsRef<std::path::Path>) {
    let mut model = model();
    model.load(path).unwrap();
    assert_eq!(model.values().map(values).collect::<Vec<_>>(), [[1.0], [2.0], [3.0]]);
}

#[test]
fn shards_load_by_their_index_or_their_folder_however_the_index_was_saved() {
    let folder = with_b_in("2.safetensors");
    loads(folder.join(INDEX));
    loads(folder.path());
    let text = fs::read_to_string(folder.join(INDEX)).unwrap();
    loads(folder.write("INDEX.JSON", format!("\u{feff}{}", text.replace('\n', "\r\n"))));
}

#[test]
fn a_hugging_face_cache_of_symlinks_loads() {
    let (blobs, snapshot) = (with_b_in("2.safetensors"), Folder::new());
    for (number, name) in blobs.names().iter().enumerate() {
        let blob = blobs.join(&format!("blob{number}"));
        fs::rename(blobs.join(name), &blob).unwrap();
        symlink(blob, snapshot.join(name)).unwrap();
    }
    loads(snapshot.path());
}

#[test]
fn an_index_that_points_outside_its_folder_is_refused() {
    let other = with_b_in("2.safetensors");
    let sibling = format!("../{}/2.safetensors", other.path().file_name().unwrap().display());
    for outside in
        [other.join("2.safetensors").to_str().unwrap(), &sibling, &format!("x/../{sibling}")]
    {
        says(refusal(&mut model(), with_b_in(outside).path()), "points outside its folder");
    }
}

#[test]
fn an_index_that_disagrees_with_its_shards_is_refused() {
    let cases = [
        (with_b_in("3.safetensors"), "shard 3.safetensors: No such file"),
        (with_b_in("1.safetensors"), "shard 1.safetensors lacks `b`, which the index puts there"),
        (sharded(json!({"a": "1.safetensors"})), "holds `c`, which the index does not put there"),
        (sharded(json!(["1.safetensors"])), "not an index of shards"),
    ];
    for (folder, cause) in cases {
        says(refusal(&mut model(), folder.path()), cause);
    }
}

#[test]
fn a_damaged_last_shard_or_an_oversized_index_leaves_the_model_unchanged() {
    let folder = with_b_in("2.safetensors");
    folder.write("2.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    says(refusal(&mut model(), folder.path()), "shard 2.safetensors: it is a Git LFS pointer");
    fs::File::create(folder.join(INDEX)).unwrap().set_len(1 << 33).unwrap();
    says(refusal(&mut model(), folder.path()), "too large");
}

#[test]
fn a_folder_must_say_which_checkpoint_it_means() {
    let (folder, full) = (Folder::new(), named(&[("a", &[1.0]), ("b", &[2.0]), ("c", &[3.0])]));
    says(refusal(&mut model(), folder.path()), "holds no `.safetensors` file");
    folder.write("pytorch_model.bin", b"PK\x03\x04\0\0\x08\x08");
    says(
        refusal(&mut model(), folder.path()),
        "pytorch_model.bin: it is a zip archive that is truncated",
    );
    full.save(folder.join("Last.SafeTensors")).unwrap();
    folder.write("._Last.SafeTensors", "what macOS leaves on a foreign disk");
    loads(folder.path());
    model().save(folder.join("best.safetensors")).unwrap();
    says(refusal(&mut model(), folder.path()), "name the one to load");
    folder.save(&full);
    loads(folder.path());
}

#[test]
fn a_whole_file_loads_beside_an_index_whose_shards_are_gone() {
    let folder = with_b_in("2.safetensors");
    folder.save(&named(&[("a", &[1.0]), ("b", &[2.0]), ("c", &[3.0])]));
    says(refusal(&mut model(), folder.path()), "name the one to load");
    for shard in ["1.safetensors", "2.safetensors"] {
        fs::remove_file(folder.join(shard)).unwrap();
        loads(folder.path());
    }
}

/// A checkpoint of `count` shards, each with its own number under that key.
fn numbered(count: u16) -> Folder {
    let (folder, mut index) = (Folder::new(), serde_json::Map::new());
    for number in 0..count {
        let (key, data) = (number.to_string(), f32::from(number).to_le_bytes());
        folder.write(&key, file(json!({&key: entry("F32", &[], 0, 4)}), &data));
        index.insert(key.clone(), key.into());
    }
    folder.write(INDEX, json!({"weight_map": index}).to_string());
    folder
}

#[test]
fn more_shards_load_than_a_process_may_have_open() {
    let Some(path) = child_path() else {
        let folder = numbered(1500);
        return says(succeed(&mut child(folder.path(), "ulimit -n 256;")), "1 passed");
    };
    let all = tch::Tensor::zeros([1500], tch::kind::FLOAT_CPU);
    all.unbind(0).load(path).unwrap();
    assert!(all.equal(&tch::Tensor::arange(1500, tch::kind::FLOAT_CPU)));
}

#[test]
fn a_shard_that_is_replaced_after_the_open_is_never_mixed_in() {
    let (folder, mut model) = (numbered(99), [0; 99].map(|_| tch::Tensor::from(-1_f32)));
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    fs::copy(folder.join("98"), folder.join("new")).unwrap();
    fs::rename(folder.join("new"), folder.join("98")).unwrap();
    says(checkpoint.load(&mut model).unwrap_err(), "was replaced");
    assert!(model.iter().all(|tensor| values(tensor) == [-1.0]));
}
