//! Files that are not what they should be.

use std::fs::{self, File};
use std::process::Command;

use proptest::prelude::*;
use serde_json::json;
use typetorch::prelude::*;
use typetorch_tests::{commands::succeed, seeded};

use crate::support::*;

#[test]
fn each_kind_of_wrong_file_is_named() {
    let one = |entry| file(json!({"a": entry}), &[0; 4]);
    let two = |a, b, len| file(json!({"a": a, "b": b}), &vec![0; len]);
    let float = |start| entry("F32", &[1], start, start + 4);
    let lfs = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";
    let cases: Vec<(Vec<u8>, &str)> = vec![
        (vec![], "it is empty"),
        (lfs.into(), "Git LFS pointer"),
        (lfs.replace('\n', "\r\n").into(), "Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl".into(), "zip archive that is truncated"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.".into(), "ends too soon"),
        (b"GGUF\x03\0\0\0\0\0".into(), "GGUF"),
        (b"\n<!DOCTYPE html><html>".into(), "web page"),
        (br#"{"weight_map": {}}"#.into(), "it is JSON"),
        (b"Entry not found".into(), "not a safetensors file"),
        ([&u64::MAX.to_le_bytes()[..], b"{\"a\""].concat(), "too large"),
        (vec![0; 64], "header is damaged"),
        (file("[]", &[]), "header is damaged"),
        (file("[".repeat(100_000), &[]), "header is damaged"),
        (one(entry("F33", &[1], 0, 4)), "in `a`: unknown variant `F33`"),
        (one(json!({"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]})), "in `a`"),
        (one(entry("F32", &[2], 0, 4)), "`a` is F32 of shape [2], which does not fit"),
        (one(entry("F32", &[1 << 62, 1 << 62], 0, 4)), "does not fit"),
        (one(entry("F32", &[1], 4, 0)), "does not fit"),
        (one(entry("F32", &[1 << 40], 0, 4 << 40)), "truncated"),
        (one(entry("U32", &[1], 0, 4)), "dtype f32 in the model, U32 in the file"),
        (two(float(0), float(2), 6), "offset for tensor `b`"),
        (two(float(0), float(8), 12), "offset for tensor `b`"),
        (two(float(0), float(4), 9), "oversized"),
        (file(format!(r#"{{"a":{},"a":{}}}"#, float(0), float(4)), &[0; 8]), "lists `a` twice"),
    ];
    let folder = Folder::new();
    for (bytes, cause) in cases {
        let message = refusal(&mut named(&[("a", &[1.0])]), folder.write("x.safetensors", bytes));
        says(&message, cause);
        says(&message, "x.safetensors");
    }
}

#[test]
fn a_header_whose_length_reads_like_another_format_loads() {
    let folder = Folder::new();
    for len in [0x7b, 0x0280, 0x213c] {
        let header = format!(
            "{:len$}",
            json!({"__metadata__": null, "a": entry("F32", &[1], 0, 4)}).to_string()
        );
        let mut model = named(&[("a", &[0.0])]);
        model.load(folder.write("x", file(header, &2f32.to_le_bytes()))).unwrap();
        assert_eq!(values(&model["a"]), [2.0]);
    }
}

#[test]
fn a_file_cut_at_any_byte_is_called_truncated() {
    let (folder, mut model) = (Folder::new(), net());
    let bytes = fs::read(folder.save(&net())).unwrap();
    for len in 1..bytes.len() {
        says(refusal(&mut model, folder.write("cut", &bytes[..len])), "truncated");
    }
}

#[test]
fn a_missing_file_and_a_pipe_are_refused() {
    let folder = Folder::new();
    says(refusal(&mut net(), folder.join("absent")), "No such file");
    succeed(Command::new("mkfifo").arg(folder.join("pipe")));
    says(refusal(&mut net(), folder.join("pipe")), "not a regular file");
}

#[test]
fn a_bool_that_is_neither_true_nor_false_is_refused() {
    let folder = Folder::new();
    let path = folder.write("x", file(json!({"0": entry("BOOL", &[2], 0, 2)}), &[1, 2]));
    says(refusal(&mut [tch::Tensor::from_slice(&[false; 2])], path), "neither 0 nor 1");
}

#[test]
fn a_file_that_shrinks_is_an_error_that_says_whether_the_model_changed() {
    let folder = Folder::new();
    let new = |value| [0; 2].map(|_| tch::Tensor::full([8 << 20], value, tch::kind::FLOAT_CPU));
    for (moment, partly) in [(0, false), (32 << 20, true)] {
        let (path, mut model) = (folder.save(&new(1)), new(0));
        let shrink = |done, _| {
            if done == moment {
                File::options().write(true).open(&path).unwrap().set_len(1000).unwrap();
            }
        };
        let loaded = Checkpoint::open(&path).unwrap().progress(shrink).load(&mut model);
        let message = loaded.unwrap_err().to_string();
        says(&message, "shrank");
        assert_eq!(message.contains("partly loaded"), partly);
        assert_eq!(model[0].max().double_value(&[]) == 1.0, partly);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_header_with_a_wrong_byte_is_refused_or_gives_the_same_model(place in 0..400_usize, byte: u8) {
        let (folder, source, mut model) = (Folder::new(), net(), net());
        let path = folder.join("x");
        source.save(&path).unwrap();
        let mut bytes = fs::read(&path).unwrap();
        let data_start = 8 + usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
        bytes[place % data_start] = byte;
        let before = state(&model);
        let loaded = model.load(folder.write("x", bytes));
        prop_assert_eq!(state(&model), if loaded.is_ok() { state(&source) } else { before });
    }
}
