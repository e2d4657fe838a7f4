//! The pieces of generated code that deal with one field or one variant.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::spanned::Spanned;
use syn::{Ident, Type};

use super::local;
use crate::ast::{Field, Item, Variant};
use crate::attr::{Attrs, Role};
use crate::usage::{is_parameter, peel};

/// The borrow checker takes time quadratic in a function's length, and treats a closure as a
/// function of its own. So a variant with more fields than this is handled in closures of this many.
pub const CHUNK: usize = 24;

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
        // With the user's own span, an error about it is the same from every derive, and is shown once.
        Bound { item, field, name: Ident::new(&format!("__field{index}"), landmark(&field.ty)) }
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

/// Calls `method` for a `#[typetorch(leaf)]` item, through a probe as for a field.
pub fn leaf_call(
    item: &Item,
    value: TokenStream,
    method: TokenStream,
    last: &Ident,
) -> TokenStream {
    let (krate, at) = (&item.krate, local("at"));
    let [leaf, access] =
        ["__leaf", "access"].map(|name| Ident::new(name, item.generics.item.span()));
    quote! {
        let #leaf = #value;
        #krate::__private::LeafProbe::of(#leaf).#access(#leaf).#method(#leaf, #at, #last)
    }
}

/// The token of a type to point at: `Arc` in `std::sync::Arc<T>`.
fn landmark(ty: &Type) -> Span {
    match peel(ty) {
        Type::Path(path) if let Some(last) = path.path.segments.last() => last.ident.span(),
        other => other.span(),
    }
}

impl Bound<'_> {
    pub fn treatment(&self) -> Treatment {
        match self.field {
            field if field.is_skipped() && (field.attrs.unchecked || field.attrs.stored) => {
                Treatment::Unchecked
            }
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
        let Attrs { transient, split, copy, .. } = self.field.attrs;
        let marks = [(transient, quote!(transient)), (split, quote!(split)), (copy, quote!(copy))];
        let marks = marks.into_iter().filter_map(|(given, mark)| given.then_some(mark));
        let merge = self.field.attrs.merge.iter();
        quote!(#krate::__private::Label::#label #(.#marks())* #(.merge(#krate::__private::Merge::#merge))*)
    }

    /// The value through which the field is reached; see the runtime's `tree::field`.
    pub fn access(&self, mode: &Ident) -> TokenStream {
        let (krate, name) = (&self.item.krate, &self.name);
        let mode = quote!(#krate::__private::#mode);
        let probe = match self.treatment() {
            Treatment::Skipped => quote!(probe_skipped::<#mode, _>),
            _ if self.field.attrs.split => quote!(SplitProbe::<#mode, _>::of),
            _ => quote!(Probe::<#mode, _>::of),
        };
        let access = Ident::new("access", name.span());
        quote!(#krate::__private::#probe(#name).#access(#name))
    }
}
