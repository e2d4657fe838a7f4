//! Strictness, and the options that relax it.

use std::path::Path;

use typetorch::ErrorKind;
use typetorch::prelude::*;

use crate::support::*;

fn open(path: &Path) -> Checkpoint<'static> {
    Checkpoint::open(path).unwrap()
}

#[test]
fn one_error_lists_every_missing_extra_and_misshaped_key_in_a_fixed_order() {
    let folder = Folder::new();
    let mut stored = named(&[("z\n", &[1.0]), ("layers.1.bias", &[1.0]), ("a", &[1.0])]);
    stored.insert("layers.0.weight".into(), tch::Tensor::ones([2, 3], tch::kind::FLOAT_CPU));
    stored.extend(named(&[("layers.0.bias", &[1.0; 3])]));
    let path = folder.save(&stored);
    let expected = format!(
        r"cannot load {}: it does not fit the model
  missing from the file (2):
    layers.1.weight
    steps
  not in the model (2):
    a
    z\n
  mismatched (2):
    layers.0.weight: shape [3, 2] in the model, [2, 3] in the file (transposed)
    layers.1.bias: shape [3] in the model, [1] in the file
  help: `Checkpoint` can `rename` or `ignore` the file's keys, and `keep` the model's tensors",
        path.display()
    );
    assert_eq!(refusal(&mut net(), &path), expected);
    assert_eq!(net().load(&path).unwrap_err().kind(), ErrorKind::Checkpoint);
}

#[test]
fn the_error_suggests_the_prefix_and_the_suggestion_works() {
    let under = |prefix: &str| std::collections::BTreeMap::from([(prefix.to_owned(), net())]);
    let (folder, source) = (Folder::new(), under("_orig_mod.module"));
    let (path, mut model) = (folder.save(&source), net());
    says(refusal(&mut model, &path), r#".strip_prefix("_orig_mod.module")` would match 5 more"#);
    for typed in ["_orig_mod.module", "_orig_mod.module.", " _orig_mod.module"] {
        let loaded = open(&path).strip_prefix(typed).build(net).unwrap();
        assert_eq!(state(&loaded), state(&source["_orig_mod.module"]));
    }

    let (path, mut outer) = (folder.save(&model), under("backbone"));
    says(refusal(&mut outer, &path), r#".add_prefix("backbone")"#);
    open(&path).add_prefix("backbone").load(&mut outer).unwrap();
    assert_eq!(state(&outer["backbone"]), state(&model));

    let path = folder.save(&under("encoder"));
    says(refusal(&mut outer, &path), r#".rename("encoder", "backbone")"#);
    open(&path).rename("encoder", "backbone").load(&mut outer).unwrap();
}

#[test]
fn renames_take_whole_segments_anywhere_and_carry_numbers() {
    let folder = Folder::new();
    let stored =
        [("net.h.7.ln.gamma", &[1.0][..]), ("net.gamma_2", &[2.0]), ("net.wrap.x", &[3.0])];
    let path = folder.save(&named(&stored));
    let mut model = named(&[("blocks.7.norm.weight", &[0.0]), ("gamma_2", &[0.0]), ("x", &[0.0])]);
    let renamed = open(&path).strip_prefix("net").rename("gamma", "weight").rename("wrap", "");
    renamed.rename("h.*.ln", "blocks.*.norm").load(&mut model).unwrap();
    assert_eq!(state(&model).into_values().collect::<Vec<_>>(), [[1.0], [2.0], [3.0]]);
}

#[test]
fn two_keys_that_are_read_as_one_path_are_an_error() {
    let folder = Folder::new();
    let path = folder.save(&named(&[("a", &[1.0]), ("old.a", &[2.0])]));
    let loaded = open(&path).strip_prefix("old").load_partial(&mut named(&[("a", &[0.0])]));
    says(loaded.unwrap_err(), "a: both `a` and `old.a` are read as it");
}

#[test]
fn a_key_is_ignored_under_its_old_name_or_its_new_one() {
    let folder = Folder::new();
    let path =
        folder.save(&named(&[("t.w", &[1.0]), ("t.h.0.mask", &[2.0]), ("t.h.1.mask", &[2.0])]));
    for pattern in ["t.h", "h.*.mask", "**.mask"] {
        let mut model = named(&[("w", &[0.0])]);
        open(&path).ignore(pattern).ignore("absent").strip_prefix("t").load(&mut model).unwrap();
        assert_eq!(values(&model["w"]), [1.0]);
    }
    let loaded = open(&path).strip_prefix("t").ignore("**").load(&mut named(&[("w", &[0.0])]));
    says(loaded.unwrap_err(), "missing from the file (1)");
}

#[test]
fn a_kept_head_stays_whatever_the_file_has_there() {
    let folder = Folder::new();
    let path = folder.save(&named(&[("body", &[1.0]), ("fc.w", &[1.0; 9]), ("fc.old", &[1.0])]));
    let mut model = named(&[("body", &[0.0]), ("fc.w", &[5.0]), ("fc.new", &[6.0])]);
    says(open(&path).keep("fcc").load(&mut model).unwrap_err(), "did you mean `fc`?");
    open(&path).keep("fc").load(&mut model).unwrap();
    assert_eq!(state(&model).into_values().collect::<Vec<_>>(), [[1.0], [6.0], [5.0]]);
}

#[test]
fn a_partial_load_returns_what_it_left_out_and_is_strict_about_the_rest() {
    let folder = Folder::new();
    let path = folder.save(&named(&[("both", &[1.0]), ("theirs", &[2.0])]));
    let mut model = named(&[("both", &[0.0]), ("ours", &[3.0])]);
    let idle = open(&path).rename("thiers", "ours").load_partial(&mut model);
    says(idle.unwrap_err(), r#"`rename("thiers", "ours")` matches no key"#);
    let left_out = open(&path).load_partial(&mut model).unwrap();
    assert_eq!([left_out.missing, left_out.unused], [["ours"], ["theirs"]]);
    assert_eq!([values(&model["both"]), values(&model["ours"])], [[1.0], [3.0]]);

    says(open(&path).load_partial(&mut named(&[("both", &[0.0; 2])])).unwrap_err(), "shape [2]");
    says(open(&path).load_partial(&mut named(&[("x.both", &[0.0])])).unwrap_err(), "add_prefix");
}

#[test]
fn progress_runs_from_nothing_to_the_total_in_steps() {
    let (folder, mut reports) = (Folder::new(), Vec::new());
    let mut model = [0; 3].map(|_| tch::Tensor::ones([5 << 20], tch::kind::FLOAT_CPU));
    let checkpoint = Checkpoint::open(folder.save(&model)).unwrap();
    checkpoint
        .progress(|done, total| reports.push((done >> 20, total >> 20)))
        .load(&mut model)
        .unwrap();
    assert_eq!(reports, [(0, 60), (40, 60), (60, 60)]);
}

#[test]
fn one_tensor_is_read_without_a_model() {
    let folder = Folder::new();
    let weight = Parameter::new(Tensor::from_array([[1.0_f32, 2.0]], Cpu));
    let file = open(&folder.save(&(weight.tied(), weight, Tensor::from_array([7_i64], Cpu))));

    for key in ["0", "1"] {
        let cast: Tensor<shape![Batch, 2], f64, _> = file.tensor(key, CpuN::<1>).unwrap();
        assert_eq!((cast.shape(), cast.to_vec()), (vec![1, 2], vec![1.0, 2.0]));
    }
    let any: Tensor = file.tensor("2", HOST).unwrap();
    assert_eq!((any.dtype(), values(any.as_tch())), (tch::Kind::Int64, vec![7.0]));

    let refusal = |key| file.tensor::<S1<1>, f32, _>(key, Cpu).unwrap_err();
    says(refusal("0"), "cannot read `0` from");
    assert_eq!(refusal("0").kind(), ErrorKind::Shape);
    says(refusal("2"), "i64 in the file");
    says(refusal("3"), "no such key");
}

#[test]
fn control_characters_in_a_key_are_escaped_in_every_message() {
    let (folder, key) = (Folder::new(), "a\u{1b}[2J\nb");
    let mut model = named(&[(key, &[1.0])]);
    let path = folder.save(&model);
    let suggestion = open(&path).keep("ab").load(&mut model).unwrap_err();
    let sparse = Named::from([(key.into(), model[key].to_sparse_sparse_dim(1))]);
    let at_path = sparse.save(&path).unwrap_err();
    assert_eq!(at_path.path(), Some(key));
    for error in [suggestion, at_path] {
        says(&error, r"a\u{1b}[2J\nb");
        assert!(!error.to_string().contains(char::is_control));
    }
}

#[test]
fn one_tensor_is_not_read_by_a_key_that_the_options_give_to_another() {
    let folder = Folder::new();
    let path = folder.save(&named(&[("ema.weight", &[1.0]), ("weight", &[2.0])]));
    let read = open(&path).strip_prefix("ema").tensor::<S1<1>, f32, _>("weight", Cpu);
    says(read.unwrap_err(), "the file's `ema.weight`");
}
