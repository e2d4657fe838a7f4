//! The derives of typetorch.

mod axis;

/// Makes a struct a named axis, for use in `shape![..]`.
///
/// A unit struct, such as `struct Seq;`, has a length that is known only at run time. Any other
/// struct is as long as its fields: a number counts 1, an array its length, and a nested axis its
/// own.
#[proc_macro_derive(Axis, attributes(typetorch))]
pub fn derive_axis(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    axis::derive(&syn::parse_macro_input!(input)).into()
}
