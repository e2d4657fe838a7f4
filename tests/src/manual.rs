//! Compiles and runs the Rust in the README and the manual, as doc tests.

macro_rules! pages {
    ($($module:ident: $file:literal,)*) => {
        $(#[cfg(doctest)]
        #[doc = include_str!(concat!("../../", $file))]
        mod $module {})*

        #[test]
        fn every_page_with_rust_in_it_is_listed() {
            for page in std::fs::read_dir(crate::commands::checkout().join("docs")).unwrap() {
                let page = page.unwrap().path();
                let has_rust = std::fs::read_to_string(&page).is_ok_and(|text| text.contains("```rust"));
                assert!(!has_rust || [$($file),*].iter().any(|file| page.ends_with(file)), "{page:?}");
            }
        }
    };
}

pages! {
    readme: "README.md",
    checkpoints: "docs/checkpoints.md",
    derives: "docs/derives.md",
    devices: "docs/devices.md",
    from_tch: "docs/from-tch.md",
    large_models: "docs/large-models.md",
    parallel: "docs/parallel.md",
    parameters: "docs/parameters.md",
    sharding: "docs/sharding.md",
    stages: "docs/stages.md",
    tensors: "docs/tensors.md",
    tour: "docs/tour.md",
    trees: "docs/trees.md",
    training: "docs/training.md",
}
