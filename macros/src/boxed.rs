//! `#[typetorch::boxed]`: makes `Box<dyn Trait>` a field that moves.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Ident, ItemTrait, Token, parse_quote};

use crate::{attr, krate};

#[derive(Default)]
struct Arguments {
    to_device: bool,
    parameters: bool,
    krate: Option<syn::Path>,
}

fn parse_arguments(input: ParseStream) -> syn::Result<Arguments> {
    let mut arguments = Arguments::default();
    while !input.is_empty() {
        let word = Ident::parse_any(input)?;
        match word.to_string().as_str() {
            "ToDevice" | "Replicate" => arguments.to_device = true,
            "Parameters" => arguments.parameters = true,
            "crate" => {
                arguments.krate =
                    Some(input.parse::<Token![=]>().and_then(|_| attr::parse_crate(input))?)
            }
            _ => {
                return Err(syn::Error::new(
                    word.span(),
                    "expected `ToDevice`, `Parameters` or `crate = path`",
                ));
            }
        }
        input.parse::<Option<Token![,]>>()?;
    }
    if !arguments.to_device && !arguments.parameters {
        (arguments.to_device, arguments.parameters) = (true, true);
    }
    Ok(arguments)
}

pub fn expand(arguments: TokenStream, input: TokenStream) -> syn::Result<TokenStream> {
    let arguments = parse_arguments.parse2(arguments)?;
    let mut item: ItemTrait = syn::parse2(input).map_err(|error| {
        syn::Error::new(error.span(), "`boxed` belongs on the trait that the layers implement")
    })?;
    let krate = krate::path(arguments.krate);
    let private = quote!(#krate::__private);
    if arguments.parameters {
        item.supertraits.push(parse_quote!(#private::Tree<#private::Names>));
    }
    if !arguments.to_device {
        return Ok(quote!(#item));
    }

    // A supertrait with a blanket impl gives each layer the one method that must be virtual.
    let (name, helper) = (item.ident.clone(), format_ident!("__Boxed{}", item.ident));
    let generics = item.generics.clone();
    let (declarations, parameters, clause) = generics.split_for_impl();
    item.supertraits.push(parse_quote!(#helper #parameters));
    let with = |param: syn::GenericParam| {
        let mut generics = generics.clone();
        generics.params.push(param);
        let (declarations, ..) = generics.split_for_impl();
        quote!(#declarations)
    };
    let with_layer = with(parse_quote!(__Layer: #name #parameters + #private::Boxable));
    let with_rule = with(parse_quote!(__Rule));
    let boxed = quote!(#private::Box<dyn #name #parameters>);
    let context = quote!(__at: &#private::Path<'_>, __cx: #private::Context<'_>);
    let visibility = &item.vis;
    Ok(quote! {
        #item

        #[doc(hidden)]
        #[diagnostic::on_unimplemented(
            message = "`{Self}` cannot be a boxed layer, whose type must not change when it moves",
            note = "derive `ToDevice` for it, and implement the trait for its `AnyDevice` form alone"
        )]
        #visibility trait #helper #generics: #private::Tree<#private::Moves> #clause {
            fn __rebuild(&self, #context) -> #krate::Result<#boxed>;
        }

        #[diagnostic::do_not_recommend]
        impl #with_layer #helper #parameters for __Layer #clause {
            fn __rebuild(&self, #context) -> #krate::Result<#boxed> {
                ::core::result::Result::Ok(#private::Box::new(#private::rebuild_boxed(self, __at, __cx)?))
            }
        }

        impl #declarations #private::Rebuild<Self> for #boxed #clause {
            fn rebuild(__source: &Self, #context) -> #krate::Result<Self> {
                #helper::__rebuild(&**__source, __at, __cx)
            }
        }

        impl #declarations #krate::ToDevice for #boxed #clause {
            type On<__D: #krate::Device> = Self;
            type As<__T: #krate::Float> = Self;
            type DeviceList<__Rest> = __Rest;
        }

        impl #declarations #krate::Replicate for #boxed #clause {}

        impl #with_rule #private::Rewrite<__Rule> for #boxed #clause {
            type Out = Self;
        }
    })
}
