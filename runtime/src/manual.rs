//! The manual. The tour is on the [front page](crate).

// The pages are Markdown files too, where a link needs its target.
#![allow(rustdoc::redundant_explicit_links)]

macro_rules! pages {
    ($($module:ident: $page:literal, $subject:literal;)*) => {$(
        #[doc = concat!($subject, "\n\n")]
        #[cfg_attr(all(doc, not(doctest)), doc = typetorch_macros::manual_page!($page))]
        pub mod $module {}
    )*};
}

pages! {
    install: "install", "Versions, libtorch, and using typetorch from your own crate.";
    derives: "derives", "Moves, casts and replicas; fields, generics and attributes.";
    trees: "trees", "Map, zip, parts, sub-modules, working copies and containers.";
    tensors: "tensors", "Shapes, dtypes, operations and gradual typing.";
    devices: "devices", "Choosing a device, finding a lost GPU, feeding, freeing and serving.";
    parameters: "parameters", "Paths, freezing, clipping and summaries.";
    checkpoints: "checkpoints", "Saving and loading safetensors.";
    training: "training", "Layers, optimizers, schedules, mixed precision, adapters and resuming.";
    stages: "stages", "Recomputation, and a block's own dtype.";
    large_models: "large-models", "Sizing without memory, splitting over devices, and offloading.";
    parallel: "parallel", "Scatter, gather, replicas and `torchrun`.";
    sharding: "sharding", "Dividing weights, gradients and optimizer state over ranks.";
    from_tch: "from-tch", "Taking a tch model across.";
    performance: "performance", "Every measured figure, with its method.";
    troubleshooting: "troubleshooting", "By symptom.";
    names: "names", "The same things in PyTorch, tch, Hasktorch and MLDataDevices.";
    architecture: "architecture", "How typetorch is built.";
}
