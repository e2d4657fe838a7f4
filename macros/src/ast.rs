//! The one model of the input that all derives share.

use std::collections::HashSet;

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Member, Type};

use crate::attr::{Attrs, Place};
use crate::errors::Errors;
use crate::generics::Generics;
use crate::krate;
use crate::usage::is_phantom;

pub struct Item {
    /// The path to the runtime crate.
    pub krate: TokenStream,
    pub generics: Generics,
    pub body: Body,
}

pub enum Body {
    /// A struct has one variant.
    Variants(Vec<Variant>),
    /// `#[typetorch(leaf)]`: the user's `Leaf` impl stands for the fields.
    Leaf,
    /// The input has errors. Its impls are placeholders, so that no further errors follow.
    Broken,
}

pub struct Variant {
    /// `Struct` or `Enum::Variant`.
    pub path: TokenStream,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub member: Member,
    pub ty: Type,
    pub attrs: Attrs,
}

impl Item {
    pub fn parse(input: &DeriveInput, errors: &mut Errors) -> Self {
        let attrs = Attrs::parse(&input.attrs, Place::Item, errors);
        let ident = &input.ident;
        let leaf = attrs.leaf;
        let variants = match &input.data {
            _ if leaf => Vec::new(),
            Data::Struct(data) => vec![Variant::parse(quote!(#ident), &data.fields, errors)],
            Data::Enum(data) => {
                let variant = |variant: &syn::Variant| {
                    Attrs::parse(&variant.attrs, Place::Variant, errors);
                    let name = &variant.ident;
                    Variant::parse(quote!(#ident::#name), &variant.fields, errors)
                };
                data.variants.iter().map(variant).collect()
            }
            Data::Union(data) => {
                errors.push(
                    data.union_token.span,
                    "typetorch cannot tell which field of a union is in use: use an enum",
                );
                Vec::new()
            }
        };
        let fields = variants.iter().flat_map(|variant| &variant.fields);
        let fields: Vec<_> =
            fields.filter(|field| !field.is_skipped()).map(|field| &field.ty).collect();
        let generics = Generics::parse(input, &fields, leaf, errors);
        let body = match (errors.any(), leaf) {
            (true, _) => Body::Broken,
            (false, true) => Body::Leaf,
            (false, false) => Body::Variants(variants),
        };
        Self { krate: krate::path(attrs.krate), generics, body }
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        let variants = match &self.body {
            Body::Variants(variants) => &variants[..],
            _ => &[],
        };
        variants.iter().flat_map(|variant| &variant.fields)
    }
}

impl Variant {
    fn parse(path: TokenStream, fields: &syn::Fields, errors: &mut Errors) -> Self {
        let field = |(member, field): (Member, &syn::Field)| Field {
            member,
            ty: field.ty.clone(),
            attrs: Attrs::parse(&field.attrs, Place::Field, errors),
        };
        let fields: Vec<_> = fields.members().zip(fields).map(field).collect();

        // Fields under their own names come first, so that a clash is reported at a `rename`.
        let mut named: Vec<_> =
            fields.iter().filter(|field| field.attrs.stored || !field.is_skipped()).collect();
        named.sort_by_key(|field| field.attrs.rename.is_some());
        let mut names = HashSet::new();
        for field in named {
            if let Some(name) = field.name().filter(|name| !names.insert(name.clone())) {
                errors.push(
                    field.attrs.rename.span(),
                    format!("another field is already named `{name}`: choose another name"),
                );
            }
        }
        Self { path, fields }
    }
}

impl Field {
    /// Its segment of a path; `None` if it is flattened.
    pub fn name(&self) -> Option<String> {
        match (&self.attrs.rename, &self.member) {
            _ if self.attrs.flatten => None,
            (Some(name), _) => Some(name.value()),
            (None, Member::Named(ident)) => Some(ident.unraw().to_string()),
            (None, Member::Unnamed(index)) => Some(index.index.to_string()),
        }
    }

    /// Whether a move clones it. A `PhantomData` is walked even if it is marked, so that its parameter can follow a move.
    pub fn is_skipped(&self) -> bool {
        self.attrs.stored || self.attrs.skip && !is_phantom(&self.ty)
    }
}
