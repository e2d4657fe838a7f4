//! The pieces of generated code that deal with one field or one variant.

use proc_macro2::TokenStream;
use quote::quote;
use syn::Ident;
use syn::spanned::Spanned;

use super::local;
use crate::ast::{Field, Item, Variant};
use crate::generics::Role;
use crate::usage::is_parameter;

/// How the walks treat a field.
pub enum Treatment {
    Walked,
    /// A device value, which follows a move.
    Device,
    Skipped,
    Unchecked,
}

/// A field, with the name that a pattern binds it to.
pub struct Bound<'a> {
    item: &'a Item,
    pub field: &'a Field,
    pub name: Ident,
}

/// A pattern that binds all the fields of `variant`, and those fields.
pub fn bind<'a>(item: &'a Item, variant: &'a Variant) -> (TokenStream, Vec<Bound<'a>>) {
    let bound = |(index, field): (usize, &'a Field)| {
        let mut name = local(&format!("field{index}"));
        name.set_span(name.span().located_at(field.ty.span()));
        Bound { item, field, name }
    };
    let fields: Vec<_> = variant.fields.iter().enumerate().map(bound).collect();
    (assemble(variant, fields.iter().map(|bound| &bound.name)), fields)
}

/// The variant with these values, or patterns, for its fields.
pub fn assemble(
    variant: &Variant,
    values: impl Iterator<Item = impl quote::ToTokens>,
) -> TokenStream {
    let (path, members) = (&variant.path, variant.fields.iter().map(|field| &field.member));
    quote!(#path { #(#members: #values),* })
}

/// A match on a reference to the item. An empty enum has no arms, and must be matched by value.
pub fn match_variants(subject: TokenStream, arms: &[TokenStream]) -> TokenStream {
    if arms.is_empty() { quote!(match *#subject {}) } else { quote!(match #subject { #(#arms)* }) }
}

impl Bound<'_> {
    pub fn treatment(&self) -> Treatment {
        match self.field {
            field if field.is_skipped() && field.attrs.has("unchecked") => Treatment::Unchecked,
            field if field.is_skipped() => Treatment::Skipped,
            field
                if self
                    .item
                    .generics
                    .with_role(Role::Device)
                    .any(|param| is_parameter(&field.ty, param)) =>
            {
                Treatment::Device
            }
            _ => Treatment::Walked,
        }
    }

    pub fn label(&self) -> TokenStream {
        let krate = &self.item.krate;
        let label = self.field.name().map_or_else(|| quote!(FLATTEN), |name| quote!(new(#name)));
        let marks =
            ["transient", "split", "copy"].into_iter().filter(|mark| self.field.attrs.has(mark));
        let marks = marks.map(|mark| quote::format_ident!("{mark}"));
        quote!(#krate::__private::Label::#label #(.#marks())*)
    }

    /// The value through which the field is reached; see the runtime's `tree::field`.
    pub fn access(&self, mode: &Ident) -> TokenStream {
        let (krate, name) = (&self.item.krate, &self.name);
        let probe = match self.treatment() {
            Treatment::Skipped => quote!(probe_skipped),
            _ if self.field.attrs.has("split") => {
                quote!(probe_split::<#krate::__private::#mode, _>)
            }
            _ => quote!(probe::<#krate::__private::#mode, _>),
        };
        // With the user's own span, the error is the same from every derive, and is shown once.
        let access = Ident::new("access", self.field.ty.span());
        quote!(#krate::__private::#probe(#name).#access())
    }
}
