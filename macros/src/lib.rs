//! The derives of typetorch. Use them through that crate, whose manual describes their attributes.
//!
//! The input is parsed and checked once (`attr`, `ast`, `generics`), and then expanded (`expand`).

mod ast;
mod attr;
mod axis;
mod boxed;
mod container;
mod errors;
mod expand;
mod generics;
mod krate;
mod manual;
mod usage;

use proc_macro::TokenStream;
use quote::quote;

use crate::{ast::Item, errors::Errors};

fn derive(
    input: TokenStream,
    expand: fn(&mut Item, &mut Errors) -> proc_macro2::TokenStream,
) -> TokenStream {
    let mut errors = Errors::default();
    let mut item = Item::parse(&syn::parse_macro_input!(input), &mut errors);
    let impls = expand(&mut item, &mut errors);
    let errors = errors.into_tokens();
    quote!(#errors #impls).into()
}

/// Lets a struct or enum move between devices and dtypes, field by field.
///
/// A parameter bounded by `Device` or `Float` is replaced in the result's type, and one that is a
/// sub-module changes as its own type does. Each field must derive `ToDevice` too, be a tensor or a
/// standard type, or be marked `#[typetorch(skip)]`.
#[proc_macro_derive(ToDevice, attributes(typetorch))]
pub fn derive_to_device(input: TokenStream) -> TokenStream {
    derive(input, expand::to_device)
}

/// Lets a type that derives `ToDevice` be copied to several devices at once.
#[proc_macro_derive(Replicate, attributes(typetorch))]
pub fn derive_replicate(input: TokenStream) -> TokenStream {
    derive(input, expand::replicate)
}

/// Names the parameters and buffers of a struct or enum by PyTorch's paths, for checkpoints and
/// optimizers.
#[proc_macro_derive(Parameters, attributes(typetorch))]
pub fn derive_parameters(input: TokenStream) -> TokenStream {
    derive(input, expand::parameters)
}

/// Put on a trait, lets `Box<dyn Trait>` be a field of a derived type.
///
/// Each type that implements the trait must derive `ToDevice` and `Parameters`, or only the one
/// named as in `#[boxed(ToDevice)]`, and be on `AnyDevice`.
#[proc_macro_attribute]
pub fn boxed(arguments: TokenStream, input: TokenStream) -> TokenStream {
    attribute(arguments, input, boxed::expand)
}

/// Put on an impl of `typetorch::tree::Container`, makes that collection a tree.
#[proc_macro_attribute]
pub fn container(arguments: TokenStream, input: TokenStream) -> TokenStream {
    attribute(arguments, input, container::expand)
}

/// With an error, the item stays as it was written, so that no further errors follow.
fn attribute(
    arguments: TokenStream,
    input: TokenStream,
    expand: fn(
        proc_macro2::TokenStream,
        proc_macro2::TokenStream,
    ) -> syn::Result<proc_macro2::TokenStream>,
) -> TokenStream {
    let input = proc_macro2::TokenStream::from(input);
    let expanded = expand(arguments.into(), input.clone());
    expanded
        .unwrap_or_else(|error| error.into_compile_error().into_iter().chain(input).collect())
        .into()
}

#[doc(hidden)]
#[proc_macro]
pub fn manual_page(name: TokenStream) -> TokenStream {
    let page = manual::page(&syn::parse_macro_input!(name));
    page.map_or_else(syn::Error::into_compile_error, |page| quote!(#page)).into()
}

/// Makes a struct or an enum a named axis, for use in `shape![..]`.
///
/// | Item | Length |
/// |---|---|
/// | `struct Seq;` | known only at run time |
/// | `struct Height<const N: usize>;` | `N` |
/// | an enum without fields | its variants, each of which is an index |
/// | a struct with fields | theirs: a number counts 1, an array its length, and a nested axis its own |
#[proc_macro_derive(Axis, attributes(typetorch))]
pub fn derive_axis(input: TokenStream) -> TokenStream {
    axis::derive(&syn::parse_macro_input!(input)).into()
}
