//! The impl of `Rebuild`: the item rebuilt, field by field, with other parameters.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};

use super::fields::{Bound, CHUNK, Treatment, assemble, bind, leaf_call, match_variants};
use super::{local, requirements, twin};
use crate::ast::{Body, Item, Variant};
use crate::attr::Role;
use crate::usage::substitute;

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
            Role::Device => changes.push(quote!(#private::TypeChange::device::<#old, #new>())),
            Role::Float => changes.push(quote!(#private::TypeChange::dtype::<#old, #new>())),
            Role::Module => {
                changes.push(quote!(<#new as #private::Rebuild<#old>>::CHANGE));
                modules.extend(quote!(#new: #private::Rebuild<#old>,));
            }
            _ => {}
        }
    }

    let (declarations, twins) = (generics.declarations(), generics.changing().map(twin));
    let (old, old_predicates) = generics.instance(|_| None);
    let is_changing = |role| !matches!(role, Role::Fixed | Role::Value);
    let (new, new_predicates) =
        generics.instance(|param| is_changing(param.role).then(|| twin(param).into_token_stream()));
    let requirements = requirements(item, quote!(#private::Tree<#private::Moves>), true);
    quote! {
        #[automatically_derived]
        impl<#declarations #(#twins),*> #private::Rebuild<#old> for #new
        where #old_predicates #new_predicates #requirements #modules
        {
            const CHANGE: #private::TypeChange = #private::TypeChange::NONE #(.and(#changes))*;

            fn rebuild(#source: &#old, #at: &#private::Path<'_>, #cx: #private::Context<'_>) -> #krate::Result<Self> {
                let #cx = #cx.within(<Self as #private::Rebuild<#old>>::CHANGE);
                #body
            }
        }
    }
}

fn arm(item: &Item, variant: &Variant) -> TokenStream {
    let (pattern, fields) = bind(item, variant);
    let (krate, ok) = (&item.krate, quote!(::core::result::Result::Ok));
    let mut values: Vec<_> = fields.iter().map(|field| rebuild(item, field)).collect();
    let mut chunks = TokenStream::new();
    if values.len() > CHUNK {
        // Left to inference, every field's type would stay open until the end, which is far slower.
        for (value, field) in values.iter_mut().zip(&fields) {
            let ty = substitute(field.field.ty.to_token_stream(), &mut |ident| {
                item.generics
                    .changing()
                    .find(|param| param.ident == *ident)
                    .map(|param| twin(param).into_token_stream())
            });
            *value = quote!(::core::convert::identity::<#ty>(#value));
        }
        for (number, values) in values.chunks_mut(CHUNK).enumerate() {
            let name = local(&format!("chunk{number}"));
            chunks.extend(
                quote!(let #name = #krate::__private::chunk(move || #ok((#(#values,)*)))?;),
            );
            for (value, index) in values.iter_mut().zip((0..).map(syn::Index::from)) {
                *value = quote!(#name.#index);
            }
        }
    }
    let value = assemble(variant, values.iter());
    let (at, cx, path) = (local("at"), local("cx"), variant.path.to_string());
    let name = path.rsplit_once("::").map(|(_, name)| name.trim()).into_iter();
    quote!(#pattern => { #(#cx.variant(#name, #at);)* #chunks #ok(#value) })
}

fn rebuild(item: &Item, field: &Bound<'_>) -> TokenStream {
    let (krate, name, at, cx) = (&item.krate, &field.name, local("at"), local("cx"));
    let (access, label) = (field.access(&format_ident!("Moves")), field.label());
    // `skip, copy` is the user's word that shards agree in it.
    let report = (!field.field.attrs.copy).then(
        || quote!(#krate::__private::DebugProbe::of(#name).report(#label, #name, #at, #cx)?;),
    );
    match field.treatment() {
        Treatment::Walked => quote!(#access.rebuild(#label, #name, #at, #cx)?),
        Treatment::Device => quote!(#krate::__private::rebuild_device(#label, #name, #at, #cx)?),
        Treatment::Skipped => quote!({ #report #access.copy(#name) }),
        Treatment::Unchecked => quote!({ #report #krate::__private::unchecked().copy(#name) }),
    }
}
