//! The impl of `Retag`: the item rebuilt, field by field, with other parameters.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};

use super::fields::{Bound, Treatment, assemble, bind, leaf_call, match_variants};
use super::{local, requirements, twin};
use crate::ast::{Body, Item, Variant};
use crate::generics::Role;

pub fn expand(item: &Item) -> TokenStream {
    let (krate, generics) = (&item.krate, &item.generics);
    let private = quote!(#krate::__private);
    let (source, at, cx) = (local("source"), local("at"), local("cx"));

    let body = match &item.body {
        Body::Broken => quote!(::core::unreachable!()),
        Body::Leaf => leaf_call(item, quote!(#source), quote!(transfer), &cx),
        Body::Variants(variants) => {
            let arms: Vec<_> = variants.iter().map(|variant| arm(item, variant)).collect();
            match_variants(source.to_token_stream(), &arms)
        }
    };

    let mut modules = TokenStream::new();
    let mut changes = Vec::new();
    for param in generics.changing() {
        let (old, new) = (&param.ident, twin(param));
        match param.role {
            Role::Device => changes.push(quote!(#private::Change::device::<#old, #new>())),
            Role::Float => changes.push(quote!(#private::Change::dtype::<#old, #new>())),
            Role::Module => {
                changes.push(quote!(<#new as #private::Retag<#old>>::CHANGE));
                modules.extend(quote!(#new: #private::Retag<#old>,));
            }
            _ => {}
        }
    }

    let (declarations, twins) = (generics.declarations(), generics.changing().map(twin));
    let (old, old_predicates) = generics.instance(|_| None);
    let is_changing = |role| !matches!(role, Role::Fixed | Role::Value);
    let (new, new_predicates) =
        generics.instance(|param| is_changing(param.role).then(|| twin(param).into_token_stream()));
    let requirements = requirements(item, quote!(#private::Walk<#private::Moves>), true);
    quote! {
        #[automatically_derived]
        impl<#declarations #(#twins),*> #private::Retag<#old> for #new
        where #old_predicates #new_predicates #requirements #modules
        {
            const CHANGE: #private::Change = #private::Change::NONE #(.and(#changes))*;

            fn retag(#source: &#old, #at: &#private::Path<'_>, #cx: #private::Context<'_>) -> #krate::Result<Self> {
                #cx.within(<Self as #private::Retag<#old>>::CHANGE, |#cx| -> #krate::Result<Self> { #body })
            }
        }
    }
}

fn arm(item: &Item, variant: &Variant) -> TokenStream {
    let (pattern, fields) = bind(item, variant);
    let value = assemble(variant, fields.iter().map(|field| rebuild(item, field)));
    quote!(#pattern => ::core::result::Result::Ok(#value),)
}

fn rebuild(item: &Item, field: &Bound<'_>) -> TokenStream {
    let (krate, name, at, cx) = (&item.krate, &field.name, local("at"), local("cx"));
    let (access, label) = (field.access(&format_ident!("Moves")), field.label());
    match field.treatment() {
        Treatment::Walked => quote!(#access.retag(#label, #name, #at, #cx)?),
        Treatment::Device => quote!(#krate::__private::retag_device(#label, #name, #at, #cx)?),
        Treatment::Skipped => quote!(#access.copy(#name)),
        Treatment::Unchecked => quote!(#krate::__private::AsPlain.copy(#name)),
    }
}
