//! The derive that makes a struct a named axis.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Data, DeriveInput, Error, Fields, GenericParam, Ident, Path, Result, Type, parse_quote};

use crate::{attr, krate};

/// The `Axis` impl for `input`. After a mistake it is a run-time axis, so that nothing cascades.
pub(crate) fn derive(input: &DeriveInput) -> TokenStream {
    let mut errors = TokenStream::new();
    let given = crate_path(input).unwrap_or_else(|error| {
        errors.extend(error.into_compile_error());
        None
    });
    let krate = krate::path(given);
    let krate: Path = parse_quote!(#krate);
    let size = size(input, &krate).unwrap_or_else(|error| {
        errors.extend(error.into_compile_error());
        quote!(#krate::Dyn)
    });

    let mut generics = input.generics.clone();
    let bounds = &mut generics.make_where_clause().predicates;
    for parameter in input.generics.type_params() {
        let name = &parameter.ident;
        bounds.push(parse_quote!(#name: #krate::rules::Single));
    }
    for parameter in input.generics.lifetimes() {
        let name = &parameter.lifetime;
        bounds.push(parse_quote!(#name: 'static));
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let (ident, name) = (&input.ident, input.ident.unraw().to_string());
    quote! {
        #errors
        #[automatically_derived]
        impl #parameters #krate::Axis for #ident #arguments #bounds {
            const NAME: &'static ::core::primitive::str = #name;
            type Size = #size;
            type IsBatch = #krate::__private::No;
        }
    }
}

/// The path in `#[typetorch(crate = ..)]`.
fn crate_path(input: &DeriveInput) -> Result<Option<Path>> {
    let mut krate = None;
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("typetorch")) {
        attribute.parse_nested_meta(|meta| {
            if !meta.path.is_ident("crate") {
                return Err(meta.error("an axis takes only `#[typetorch(crate = path)]`"));
            }
            krate = Some(attr::parse_crate(meta.value()?)?);
            Ok(())
        })?;
    }
    Ok(krate)
}

/// `Dyn` for a unit struct, else the `Const` that adds up the fields.
fn size(input: &DeriveInput, krate: &Path) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        let message = "only a struct can be an axis: write `struct Seq;` for a run-time length, \
                       or give it a field for each element";
        return Err(Error::new(input.ident.span(), message));
    };
    if matches!(data.fields, Fields::Unit) {
        return Ok(quote!(#krate::Dyn));
    }
    if let Some(parameter) =
        input.generics.params.iter().find(|p| !matches!(p, GenericParam::Type(_)))
    {
        let message = "the length of an axis cannot depend on a const or lifetime parameter: \
                       remove it, or use `Const<N>` as the axis";
        return Err(Error::new_spanned(parameter, message));
    }
    let mut singles = Singles(input.generics.type_params().map(|p| &p.ident).collect());
    let widths = data.fields.iter().map(|field| {
        let mut ty = field.ty.clone();
        singles.visit_type_mut(&mut ty);
        let width = quote!(#krate::rules::Width);
        quote_spanned!(field.ty.span()=> <#ty as #width>::WIDTH)
    });
    let widths: Vec<_> = widths.collect();
    Ok(if widths.is_empty() {
        quote!(#krate::Const<0>)
    } else {
        quote!(#krate::Const<{ #(#widths)+* }>)
    })
}

/// Replaces these type parameters, which a constant may not mention, with a one-element type.
struct Singles<'a>(Vec<&'a Ident>);

impl VisitMut for Singles<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::Path(path) if self.0.iter().any(|&name| path.path.is_ident(name)) => {
                *ty = parse_quote!(::core::primitive::f32);
            }
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
