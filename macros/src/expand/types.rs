//! The impls without bodies, which say what a move makes of the item's type.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};

use super::{requirements, twin};
use crate::ast::Item;
use crate::attr::Role;
use crate::generics::Param;

/// An impl of `name` for the item, wherever it can be moved.
fn movable(item: &Item, name: TokenStream, body: TokenStream) -> TokenStream {
    let krate = &item.krate;
    let declarations = item.generics.declarations();
    let (ty, predicates) = item.generics.instance(|_| None);
    let module = if item.generics.is_expressible() {
        quote!(#krate::ToDevice)
    } else {
        quote!(#krate::__private::Tree<#krate::__private::Moves>)
    };
    let requirements = requirements(item, module, true);
    quote! {
        #[automatically_derived]
        impl<#declarations> #krate::#name for #ty where #predicates #requirements { #body }
    }
}

pub fn to_device(item: &Item) -> TokenStream {
    let (krate, generics) = (&item.krate, &item.generics);
    if !generics.is_expressible() {
        return movable(item, quote!(Convert), quote!());
    }
    let changed = |role: Role, to: TokenStream, projection: TokenStream| {
        let replace = |Param { ident, role: own, .. }: &Param| match own {
            Role::Module => Some(quote!(<#ident as #krate::ToDevice>::#projection<#to>)),
            _ => (*own == role).then(|| to.clone()),
        };
        generics.instance(replace).0
    };
    let on = changed(Role::Device, quote!(__D), quote!(On));
    let cast = changed(Role::Float, quote!(__T), quote!(As));
    let list =
        generics.params.iter().rfold(
            quote!(__Rest),
            |rest, Param { ident, role, .. }| match role {
                Role::Device => quote!((#ident, #rest)),
                Role::Module => quote!(<#ident as #krate::ToDevice>::DeviceList<#rest>),
                _ => rest,
            },
        );
    let body = quote! {
        type On<__D: #krate::Device> = #on;
        type As<__T: #krate::Float> = #cast;
        type DeviceList<__Rest> = #list;
    };
    movable(item, quote!(ToDevice), body)
}

pub fn replicate(item: &Item) -> TokenStream {
    let name = if item.generics.is_expressible() {
        quote!(Replicate)
    } else {
        quote!(__private::ReplicateBounded)
    };
    movable(item, name, quote!())
}

/// The item's type under a rule, for `replace_device`, scatter and gather.
pub fn rewrite(item: &Item) -> TokenStream {
    let (krate, generics) = (&item.krate, &item.generics);
    // The type that maps a parameter, and the trait by which it does.
    let mapping = |param: &Param| {
        let (ident, other) = (&param.ident, twin(param));
        match param.role {
            Role::Device => Some((quote!(__Rule), quote!(#krate::__private::MapDevice<#ident>))),
            Role::Batch => {
                Some((quote!(__Rule), quote!(#krate::__private::MapBatch<#ident, #other>)))
            }
            Role::Module => {
                Some((quote!(#ident), quote!(#krate::__private::Rewrite<__Rule, #other>)))
            }
            _ => None,
        }
    };
    let twins = generics.params.iter().filter(|param| mapping(param).is_some()).map(twin);
    let mappings = generics.params.iter().filter_map(mapping).map(|(by, name)| quote!(#by: #name,));

    let declarations = generics.declarations();
    let (ty, predicates) = generics.instance(|_| None);
    let (other, other_predicates) =
        generics.instance(|param| mapping(param).map(|_| twin(param).into_token_stream()));
    let (out, out_predicates) =
        generics.instance(|param| mapping(param).map(|(by, name)| quote!(<#by as #name>::Out)));
    quote! {
        #[automatically_derived]
        impl<#declarations #(#twins,)* __Rule> #krate::__private::Rewrite<__Rule, #other> for #ty
        where #(#mappings)* #predicates #other_predicates #out_predicates
        {
            type Out = #out;
        }
    }
}
