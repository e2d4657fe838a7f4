//! Finds the runtime crate.

use proc_macro_crate::FoundCrate;
use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};

/// The path that the user gave, else the name under which their manifest has the crate.
pub fn path(given: Option<syn::Path>) -> TokenStream {
    if let Some(path) = given {
        return path.into_token_stream();
    }
    match proc_macro_crate::crate_name("typetorch") {
        Ok(FoundCrate::Name(name)) => {
            let name = format_ident!("{name}");
            quote!(::#name)
        }
        _ => quote!(::typetorch),
    }
}
