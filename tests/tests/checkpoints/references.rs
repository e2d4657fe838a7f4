//! Values behind references.

use std::fs;

use typetorch::interop::{copy_from_var_store, to_var_store};
use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::prelude::*;

use crate::support::*;

#[test]
fn shared_references_save_what_the_values_do() {
    let (folder, model) = (Folder::new(), Linear::<4, 2, Cpu>::new(Cpu));
    let optimizer = AdamW::new(&model, 0.1).unwrap();
    let paths = ["shared", "ranks", "owned"].map(|name| folder.join(name));
    (&model, &optimizer).save(&paths[0]).unwrap();
    let parallel = DataParallel::new(model, [HOST]).unwrap();
    parallel.world().save(&(parallel.model(), &optimizer), &paths[1]).unwrap();
    (parallel.into_model(), optimizer).save(&paths[2]).unwrap();
    let [shared, ranks, owned] = paths.map(|path| fs::read(path).unwrap());
    assert!(shared == owned && ranks == owned);
}

#[test]
fn nothing_is_loaded_through_a_shared_reference() {
    let (folder, source) = (Folder::new(), (net(), net()));
    let (path, store) = (folder.save(&source), to_var_store(&source, Cpu).unwrap());
    let (mut first, second) = (net(), net());
    let mut both = (&mut first, &second);
    let before = state(&both);
    says(both.load(&path).unwrap_err(), "`1`: it is behind a shared reference");
    says(Checkpoint::open(&path).unwrap().load_partial(&mut both).unwrap_err(), "`&mut`");
    says(copy_from_var_store(&mut both, &store).unwrap_err(), "`&mut`");
    assert_eq!(state(&both), before);

    // Plain data has nothing to be written.
    let mut labelled = (first, "label", &[1, 2][..], std::path::Path::new("path"));
    labelled.load(folder.save(&(&second,))).unwrap();
    assert_eq!(state(&labelled.0), state(&second));
}

#[test]
fn no_other_call_writes_through_a_shared_reference() {
    let model = net();
    let values: Vec<_> = model.flatten_parameters().iter().map(|p| p.zeros_like()).collect();
    let (before, mut shared) = (state(&model), (&model,));
    let results = [
        shared.freeze(""),
        shared.unfreeze(""),
        shared.replace_parameters(&values),
        shared.map_parameters(|_, value| value.zeros_like()),
        shared.clip_gradient_norm(1.0).map(drop),
    ];
    results.into_iter().for_each(|result| says(result.unwrap_err(), "shared reference"));
    assert!(std::panic::catch_unwind(|| (&net(),).clear_gradients()).is_err());
    assert_eq!((state(&model), model.trainable_count()), (before, 18));
}
