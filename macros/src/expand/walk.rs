//! The impl of `Tree`, which `ToDevice` and `Parameters` each write for their own mode.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use super::fields::{CHUNK, Treatment, bind, leaf_call, match_variants};
use super::{is_generic, local, requirements};
use crate::ast::{Body, Field, Item};

pub fn expand(item: &Item, mode: &str) -> TokenStream {
    let krate = &item.krate;
    let private = quote!(#krate::__private);
    let (at, visit, mode) = (local("at"), local("visit"), format_ident!("{mode}"));
    let done = quote!(::core::result::Result::Ok(()));

    let (walk, walk_mut) = match &item.body {
        Body::Leaf if mode == "Moves" => {
            (leaf_call(item, quote!(self), quote!(walk), &visit), done)
        }
        Body::Leaf | Body::Broken => (done.clone(), done),
        Body::Variants(variants) => {
            let (mut arms, mut mut_arms) = (Vec::new(), Vec::new());
            for variant in variants {
                let (pattern, fields) = bind(item, variant);
                let (mut checks, mut nodes, mut mut_nodes) = (Vec::new(), Vec::new(), Vec::new());
                for field in &fields {
                    let (access, label, name) = (field.access(&mode), field.label(), &field.name);
                    match field.treatment() {
                        _ if field.field.attrs.stored && mode == "Names" => {
                            nodes.push(quote!(#private::STORING.node(#label, #name)));
                            mut_nodes.push(quote!(#private::STORING.node_mut(#label, #name)));
                        }
                        Treatment::Walked => {
                            nodes.push(quote!(#access.node(#label, #name)));
                            mut_nodes.push(quote!(#access.node_mut(#label, #name)));
                        }
                        Treatment::Skipped => checks.push(access),
                        Treatment::Device | Treatment::Unchecked => {}
                    }
                }
                let walk = in_chunks(
                    item,
                    &nodes,
                    |nodes| quote!(#private::walk_fields::<#private::#mode>(&[#(#nodes),*], #at, #visit)),
                );
                let walk_mut = in_chunks(
                    item,
                    &mut_nodes,
                    |nodes| quote!(#private::walk_fields_mut::<#private::#mode, _>([#(#nodes),*], #at, #visit)),
                );
                arms.push(quote!(#pattern => { #(#checks;)* #walk }));
                mut_arms.push(quote!(#pattern => { #walk_mut }));
            }
            (match_variants(quote!(self), &arms), match_variants(quote!(self), &mut_arms))
        }
    };

    let offer = (mode == "Names").then(|| quote!(#visit.submodule(#at, self)?;));
    let declarations = item.generics.declarations();
    let (ty, predicates) = item.generics.instance(|_| None);
    let mut requirements = requirements(item, quote!(#private::Tree<#private::#mode>), false);
    for Field { ty, attrs, .. } in item.fields().filter(|_| mode == "Names") {
        let is_bound = attrs.stored && is_generic(item, ty);
        requirements.extend(is_bound.then(|| quote!(#ty: #krate::rules::Storable,)));
    }
    quote! {
        #[automatically_derived]
        impl<#declarations> #private::Tree<#private::#mode> for #ty where #predicates #requirements {
            fn walk(&self, #at: &#private::Path<'_>, #visit: &mut #private::Visit<'_>) -> #krate::Result<()> {
                #walk
            }

            fn walk_mut<'__leaf, '__self: '__leaf>(
                &'__leaf mut self,
                #at: &#private::Path<'_>,
                #visit: &mut dyn #private::VisitMut<'__leaf, '__self>,
            ) -> #krate::Result<()> where Self: '__self {
                #offer
                #walk_mut
            }
        }
    }
}

/// The code that `walk` gives for all of `nodes`.
fn in_chunks(
    item: &Item,
    nodes: &[TokenStream],
    walk: impl Fn(&[TokenStream]) -> TokenStream,
) -> TokenStream {
    if nodes.len() <= CHUNK {
        return walk(nodes);
    }
    let (krate, visit, walks) = (&item.krate, local("visit"), nodes.chunks(CHUNK).map(walk));
    quote! {
        #({
            let #visit = &mut *#visit;
            #krate::__private::chunk(move || #walks)?;
        })*
        ::core::result::Result::Ok(())
    }
}
