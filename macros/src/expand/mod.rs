//! Writes the impls. Their bodies only list fields; the runtime crate does the work.

mod fields;
mod rebuild;
mod types;
mod walk;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::Ident;

use crate::ast::{Body, Item};
use crate::attr::Role;
use crate::errors::Errors;
use crate::generics::Param;
use crate::usage::mention;

pub fn to_device(item: &mut Item, errors: &mut Errors) -> TokenStream {
    refuse_changes_in_skipped_fields(item, errors);
    let parts = [
        walk::expand(item, "Moves"),
        rebuild::expand(item),
        types::to_device(item),
        types::rewrite(item),
    ];
    quote!(#(#parts)*)
}

pub fn replicate(item: &mut Item, _: &mut Errors) -> TokenStream {
    refuse_changes_in_skipped_fields(item, &mut Errors::default());
    types::replicate(item)
}

pub fn parameters(item: &mut Item, _: &mut Errors) -> TokenStream {
    walk::expand(item, "Names")
}

/// A skipped field is cloned, so its type cannot follow a move.
fn refuse_changes_in_skipped_fields(item: &mut Item, errors: &mut Errors) {
    for field in item.fields().filter(|field| field.is_skipped()) {
        if let Some(param) =
            item.generics.changing().find_map(|param| mention(&field.ty, &param.ident))
        {
            let message = format!(
                "`{param}` changes when this type is moved or cast, so a skipped field cannot use it: \
                 remove `skip`, or give the field a type parameter of its own"
            );
            errors.push(param.span(), message);
        }
    }
    if errors.any() {
        item.body = Body::Broken;
    }
}

/// A name that cannot meet one of the user's.
fn local(name: &str) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}

/// The parameter that stands for `param` in a second instance of the item.
fn twin(param: &Param) -> Ident {
    format_ident!("__Other{}", param.ident)
}

/// Whether `ty` uses a type parameter of the item.
fn is_generic(item: &Item, ty: &syn::Type) -> bool {
    let mut types = item.generics.params.iter().filter(|param| param.role != Role::Value);
    types.any(|param| mention(ty, &param.ident).is_some())
}

/// What an impl needs beyond the item's own predicates: `module` of each sub-module, a `Leaf` impl
/// if the item is one, and plainness of skipped fields that are generic.
fn requirements(item: &Item, module: TokenStream, cloned: bool) -> TokenStream {
    let krate = &item.krate;
    let modules = item.generics.with_role(Role::Module);
    let mut predicates = quote!(#(#modules: #module,)*);
    for field in item.fields().filter(|field| field.is_skipped() && is_generic(item, &field.ty)) {
        let ty = &field.ty;
        predicates.extend((!field.attrs.unchecked).then(|| quote!(#ty: ::core::marker::Sync,)));
        predicates.extend(cloned.then(|| quote!(#ty: ::core::clone::Clone,)));
    }
    if matches!(item.body, Body::Leaf) && !item.generics.params.is_empty() {
        predicates.extend(quote!(Self: #krate::Leaf,));
    }
    predicates
}
