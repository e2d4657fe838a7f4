//! Collects every mistake, so that one compilation reports them all.

use std::fmt::Display;

use proc_macro2::{Span, TokenStream};

#[derive(Default)]
pub struct Errors(Option<syn::Error>);

impl Errors {
    pub fn push(&mut self, span: Span, message: impl Display) {
        self.keep(Err(syn::Error::new(span, message)));
    }

    pub fn keep(&mut self, outcome: syn::Result<()>) {
        match (outcome, &mut self.0) {
            (Ok(()), _) => {}
            (Err(error), Some(errors)) => errors.combine(error),
            (Err(error), none) => *none = Some(error),
        }
    }

    pub fn any(&self) -> bool {
        self.0.is_some()
    }

    pub fn into_tokens(self) -> TokenStream {
        self.0.map(syn::Error::into_compile_error).unwrap_or_default()
    }
}
