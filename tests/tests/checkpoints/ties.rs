//! Tensors that share their elements.

use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::support::*;

#[derive(Parameters)]
struct Tied {
    embed: Parameter<S1<2>, f32>,
    head: Parameter<S1<2>, f32>,
}

fn tied(device: AnyDevice) -> Tied {
    let embed = Parameter::normal(1.0, device);
    Tied { head: embed.tied(), embed }
}

#[test]
fn a_tie_is_stored_once_and_loads_under_either_name() {
    let folder = Folder::new();
    for device in devices_but_mps() {
        assert_eq!(keys(&folder.save(&tied(device))), ["embed"]);
        for names in [&["embed"][..], &["head"], &["embed", "head"]] {
            let stored: Vec<_> = names.iter().map(|&name| (name, &[1.0, f32::NAN][..])).collect();
            let mut model = tied(device);
            model.load(folder.save(&named(&stored))).unwrap();
            assert_eq!(values(model.head.as_tch())[0], 1.0);
            assert_eq!(model.parameter_count(), 2);
        }
    }
}

#[test]
fn a_file_that_contradicts_a_tie_is_an_error_even_in_its_last_element() {
    let (folder, len) = (Folder::new(), (1 << 20) + 1);
    let zeros = || tch::Tensor::zeros([len], tch::kind::FLOAT_CPU);
    let stored = [zeros(), zeros()];
    let _ = stored[1].get(len - 1).fill_(1);
    let shared = zeros() + 5;
    let error =
        [shared.shallow_clone(), shared.shallow_clone()].load(folder.save(&stored)).unwrap_err();
    says(error, "1: it is tied to `0`, but the file gives them different values");
    assert_eq!(shared.min().double_value(&[]), 5.0);
}

#[test]
fn a_stored_tie_fills_both_tensors_of_an_untied_model() {
    let (folder, source) = (Folder::new(), tied(HOST));
    let path = folder.save(&source);
    let mut untied = named(&[("embed", &[0.0; 2]), ("head", &[0.0; 2])]);
    untied.load(&path).unwrap();
    let mut head = named(&[("out", &[0.0; 2])]);
    Checkpoint::open(&path).unwrap().rename("head", "out").load(&mut head).unwrap();
    let expected = values(source.embed.as_tch());
    assert!(untied.values().chain(head.values()).all(|tensor| values(tensor) == expected));
}

#[test]
fn a_stored_view_follows_its_parameter_frozen_or_not() {
    let new = || {
        let typed = Parameter::<S2<2, 3>, f32, Cpu>::normal(1.0, Cpu);
        let raw = tch::Tensor::randn([2, 3], tch::kind::FLOAT_CPU).set_requires_grad(true);
        (typed.t(), typed, raw.tr(), raw)
    };
    let (folder, mut source, mut target) = (Folder::new(), new(), new());
    assert_eq!(keys(&folder.save(&source)), ["1", "3"]);
    source.freeze("").unwrap();
    target.load(folder.save(&source)).unwrap();
    assert_eq!(values(target.0.as_tch()), values(source.0.as_tch()));
    assert_eq!(values(&target.2), values(&source.2));
    target.0.as_tch().sum(None).backward();
    assert!(target.1.grad().is_some());
}

#[test]
fn overlapping_tensors_load_only_from_a_file_that_agrees_on_the_overlap() {
    let folder = Folder::new();
    let stored =
        |last: f32| named(&[("0", &[1.0, 2.0]), ("1", &[2.0, 3.0, 4.0]), ("2", &[2.0, 3.0, last])]);
    let all = tch::Tensor::zeros([4], tch::kind::FLOAT_CPU);
    let mut model = [all.narrow(0, 0, 2), all.narrow(0, 1, 3), all.as_strided([3], [1], 1)];
    says(refusal(&mut model, folder.save(&stored(9.0))), "different values");
    let mut shifted = stored(4.0);
    shifted.extend(named(&[("0", &[1.0, 7.0])]));
    says(refusal(&mut model, folder.save(&shifted)), "1: it is tied to `0`");
    model.load(folder.save(&stored(4.0))).unwrap();
    assert_eq!(values(&all), [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn columns_of_one_matrix_are_no_tie() {
    let (folder, matrix) = (Folder::new(), tch::Tensor::zeros([2, 2], tch::kind::FLOAT_CPU));
    let path = folder.save(&named(&[("0", &[1.0, 3.0]), ("1", &[2.0, 4.0])]));
    matrix.unbind(1).load(path).unwrap();
    assert_eq!(values(&matrix), [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn an_expanded_buffer_loads_only_values_that_repeat() {
    let folder = Folder::new();
    let mut model = [tch::Tensor::from(0.0_f32).expand([2], false)];
    says(refusal(&mut model, folder.save(&named(&[("0", &[1.0, 2.0])]))), "repeats its elements");
    model.load(folder.save(&[tch::Tensor::from(3.0_f32).expand([2], false)])).unwrap();
    assert_eq!(values(&model[0]), [3.0; 2]);
}

#[test]
fn a_tie_named_format_survives_beside_the_format() {
    let (folder, mut tied) = (Folder::new(), named(&[("a", &[4.0])]));
    tied.insert("format".into(), tied["a"].shallow_clone());
    let path = folder.save(&tied);
    says(String::from_utf8_lossy(&std::fs::read(&path).unwrap()), r#""format":"pt""#);
    let mut apart = named(&[("a", &[0.0]), ("format", &[0.0])]);
    apart.load(&path).unwrap();
    assert_eq!(state(&apart).into_values().collect::<Vec<_>>(), [[4.0], [4.0]]);

    // Version 0.1.0 wrote such a tie over the format.
    let header =
        serde_json::json!({"__metadata__": {"format": "a"}, "a": entry("F32", &[1], 0, 4)});
    apart.load(folder.write("old", file(header, &5_f32.to_le_bytes()))).unwrap();
    assert_eq!(values(&apart["format"]), [5.0]);

    let path = folder.save(&named(&[("pt", &[1.0])]));
    says(refusal(&mut named(&[("pt", &[0.0]), ("format", &[0.0])]), path), "missing from the file");
}
