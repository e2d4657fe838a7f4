//! The tests of the typed operations once more, with `Here` on a card.

#[macro_use]
#[path = "../tensor/reference.rs"]
mod reference;

#[path = "../tensor/arranging.rs"]
mod arranging;
#[path = "../tensor/autograd.rs"]
mod autograd;
#[path = "../tensor/data.rs"]
mod data;
#[path = "../tensor/dtypes.rs"]
mod dtypes;
#[path = "../tensor/functions.rs"]
mod functions;
#[path = "../tensor/generic.rs"]
mod generic;
#[path = "../tensor/gradual.rs"]
mod gradual;
#[path = "../tensor/named.rs"]
mod named;
#[path = "../tensor/operations.rs"]
mod operations;
#[path = "../tensor/options.rs"]
mod options;
#[path = "../tensor/properties.rs"]
mod properties;
#[path = "../tensor/shapes.rs"]
mod shapes;

type Here = typetorch::Cuda<0>;
const HERE: Here = typetorch::Cuda;

/// The test harness has no way to skip tests at run time, so this runs before it.
#[used]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_os = "macos"), unsafe(link_section = ".init_array"))]
static SKIP_WITHOUT_A_CARD: extern "C" fn() = {
    extern "C" fn check() {
        if typetorch_tests::cards().is_empty() {
            typetorch_tests::skip("the typed operations on CUDA: no GPU is present");
            std::process::exit(0);
        }
    }
    check
};
