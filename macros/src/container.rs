//! `#[typetorch::container]`: gives a collection the impls that the derives would.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::parse::{ParseStream, Parser};
use syn::{ImplItem, ItemImpl, Token};

use crate::usage::{is_parameter, mention, substitute};
use crate::{attr, krate};

fn parse_arguments(input: ParseStream) -> syn::Result<Option<syn::Path>> {
    if input.is_empty() {
        return Ok(None);
    }
    input.parse::<Token![crate]>().and_then(|_| input.parse::<Token![=]>())?;
    attr::parse_crate(input).map(Some)
}

/// The type parameter that the impl gives as its `Item`.
fn item_parameter(item: &ItemImpl) -> syn::Result<&syn::Ident> {
    let ty = item.items.iter().find_map(|member| match member {
        ImplItem::Type(member) if member.ident == "Item" => Some(&member.ty),
        _ => None,
    });
    let param =
        ty.and_then(|ty| item.generics.type_params().find(|param| is_parameter(ty, &param.ident)));
    let unbounded = param.filter(|param| {
        param.bounds.is_empty() && mention(&item.generics.where_clause, &param.ident).is_none()
    });
    unbounded.map(|param| &param.ident).ok_or_else(|| {
        let message = "write `type Item = T`, where `T` is a parameter of this impl with no bound: a move changes it";
        syn::Error::new_spanned(ty.unwrap_or(&item.self_ty), message)
    })
}

pub fn expand(arguments: TokenStream, input: TokenStream) -> syn::Result<TokenStream> {
    let krate = krate::path(parse_arguments.parse2(arguments)?);
    let item: ItemImpl = syn::parse2(input).map_err(|error| {
        syn::Error::new(error.span(), "`container` belongs on an impl of `Container`")
    })?;
    let (private, ty, old) = (quote!(#krate::__private), &item.self_ty, item_parameter(&item)?);
    let with = |new: TokenStream| {
        substitute(ty.to_token_stream(), &mut |ident| (ident == old).then(|| new.clone()))
    };
    let [other, on, cast, out] =
        [quote!(__Other), quote!(#old::On<__D>), quote!(#old::As<__T>), quote!(#old::Out)]
            .map(with);
    let params = item.generics.params.iter();
    let params = quote!(#(#params,)*);
    let predicates = item.generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let predicates = quote!(#(#predicates,)*);
    let (at, done) = (quote!(at: &#private::Path<'_>), quote!(#krate::Result<()>));
    Ok(quote! {
        #item

        impl<#params __M> #private::Tree<__M> for #ty where #predicates #old: #private::Tree<__M> {
            fn walk(&self, #at, visit: &mut #private::Visit<'_>) -> #done {
                #private::items::walk(self, at, visit)
            }

            fn walk_mut<'__leaf, '__self: '__leaf>(
                &'__leaf mut self,
                #at,
                visit: &mut dyn #private::VisitMut<'__leaf, '__self>,
            ) -> #done where Self: '__self {
                #private::items::walk_mut(self, at, visit)
            }

            fn is_tensor_free() -> bool {
                #old::is_tensor_free()
            }
        }

        impl<#params __Other> #private::Rebuild<#ty> for #other where #predicates __Other: #private::Rebuild<#old> {
            const CHANGE: #private::TypeChange = __Other::CHANGE;

            fn rebuild(source: &#ty, #at, cx: #private::Context<'_>) -> #krate::Result<Self> {
                #private::items::rebuild::<#ty, __Other>(source, at, cx)
            }
        }

        impl<#params> #krate::ToDevice for #ty where #predicates #old: #krate::ToDevice {
            type On<__D: #krate::Device> = #on;
            type As<__T: #krate::Float> = #cast;
            type DeviceList<__Rest> = #old::DeviceList<__Rest>;
        }

        impl<#params> #krate::Replicate for #ty where #predicates #old: #krate::Replicate {}

        impl<#params __Other, __Rule> #private::Rewrite<__Rule, #other> for #ty
        where #predicates #old: #private::Rewrite<__Rule, __Other>
        {
            type Out = #out;
        }
    })
}
