//! Where type parameters are mentioned, and renaming them.

use proc_macro2::{Group, Ident, TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Type, TypePath};

/// `ty` without the brackets that a `macro_rules!` or a user put round it.
pub fn peel(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => peel(&group.elem),
        Type::Paren(paren) => peel(&paren.elem),
        other => other,
    }
}

/// Whether `ty` is `param` and nothing more.
pub fn is_parameter(ty: &Type, param: &Ident) -> bool {
    matches!(peel(ty), Type::Path(path) if path.qself.is_none() && path.path.is_ident(param))
}

/// Only a hint: a type of this name that holds a tensor is walked like any other.
pub fn is_phantom(ty: &Type) -> bool {
    matches!(peel(ty), Type::Path(path) if path.path.segments.last().is_some_and(|last| last.ident == "PhantomData"))
}

/// Whether a value of type `ty` may hold a `param`, rather than name it in a marker or a projection.
pub fn holds(ty: &Type, param: &Ident) -> bool {
    struct Finder<'a>(&'a Ident, bool);

    impl Visit<'_> for Finder<'_> {
        fn visit_type(&mut self, ty: &Type) {
            match ty {
                _ if is_parameter(ty, self.0) => self.1 = true,
                Type::Macro(_) => self.1 |= mention(ty, self.0).is_some(),
                Type::Path(TypePath { qself: Some(_), .. }) => {}
                _ if is_phantom(ty) => {}
                _ => visit::visit_type(self, ty),
            }
        }
    }

    let mut finder = Finder(param, false);
    finder.visit_type(ty);
    finder.1
}

/// The first place where `tokens` name `param`.
pub fn mention(tokens: impl ToTokens, param: &Ident) -> Option<Ident> {
    let mut found = None;
    substitute(tokens.into_token_stream(), &mut |ident| {
        if ident == param && found.is_none() {
            found = Some(ident.clone());
        }
        None
    });
    found
}

/// Replaces each identifier that could be a type parameter with what `replace` gives for it, if
/// anything. It works on tokens, so that it reaches into macro calls.
pub fn substitute(
    tokens: TokenStream,
    replace: &mut impl FnMut(&Ident) -> Option<TokenStream>,
) -> TokenStream {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let punct = |index: Option<usize>| match index.and_then(|index| tokens.get(index)) {
        Some(TokenTree::Punct(punct)) => punct.as_char(),
        _ => ' ',
    };
    let mut out = TokenStream::new();
    for (index, token) in tokens.iter().enumerate() {
        // Not a later segment of a path, a lifetime, or the name in `Trait<Name = ..>`.
        let around =
            (punct(index.checked_sub(2)), punct(index.checked_sub(1)), punct(Some(index + 1)));
        let free = !matches!(around, (':', ':', _) | (_, '\'', _) | (_, _, '='));
        match token {
            TokenTree::Ident(ident) if free && let Some(new) = replace(ident) => out.extend(new),
            TokenTree::Group(group) => {
                let mut new = Group::new(group.delimiter(), substitute(group.stream(), replace));
                new.set_span(group.span());
                new.to_tokens(&mut out);
            }
            other => other.to_tokens(&mut out),
        }
    }
    out
}
