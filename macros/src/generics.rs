//! The role of each generic parameter.
//!
//! A moved type is worked out from the parameters alone, and no walked field's type is put in a
//! where-clause. That is why recursion, private field types and pinned fields need no special code.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{DeriveInput, GenericParam, Ident, Type, TypeParamBound, WherePredicate};

use crate::attr::{Attrs, Place, Role};
use crate::errors::Errors;
use crate::usage::{holds, is_parameter, mention, substitute};

pub struct Param {
    pub ident: Ident,
    pub role: Role,
    /// As it is declared on an impl, and as it is given to the type.
    declaration: TokenStream,
    pub argument: TokenStream,
}

pub struct Generics {
    pub params: Vec<Param>,
    /// Inline bounds and the where-clause, one bound to a predicate.
    predicates: Vec<Predicate>,
    pub item: Ident,
}

struct Predicate {
    tokens: TokenStream,
    /// For `Param: Trait`, the two names. That of a trait with arguments ends in `<>`.
    simple: Option<(Ident, String)>,
}

/// The role that each of typetorch's bounds gives a parameter. The first row that applies wins.
const ROLES: [(Role, &[&str]); 5] = [
    (Role::Device, &["Device", "StaticDevice", "SameDevice<>"]),
    (Role::Float, &["Float"]),
    (Role::Fixed, &["DType", "Elem", "Numeric", "Promote<>", "SameDType<>"]),
    (Role::Fixed, &["Dim", "StaticDim", "Axis"]),
    (
        Role::Fixed,
        &[
            "Shape",
            "StaticShape",
            "ArrayShape",
            "EndsWith<>",
            "LastAxis<>",
            "AxisAt<>",
            "InsertAt<>",
            "Has<>",
            "Matmul<>",
            "Transpose",
        ],
    ),
];

/// Bounds that every device and every float meets.
const ALWAYS: [&str; 8] = ["Copy", "Clone", "Debug", "PartialEq", "Send", "Sync", "Unpin", "Sized"];

impl Generics {
    /// `fields` are the types of the fields that are not skipped.
    pub fn parse(input: &DeriveInput, fields: &[&Type], leaf: bool, errors: &mut Errors) -> Self {
        let mut predicates = predicates(&input.generics);
        let mut aliased = Vec::new();
        let param = |param: &GenericParam| match param {
            GenericParam::Type(param) => {
                let ident = &param.ident;
                let attrs = Attrs::parse(&param.attrs, Place::TypeParameter, errors);
                let mut role = role(ident, &attrs, &predicates, fields);
                // The mark says what a bound under another name, such as `D: Dev`, stands for.
                match attrs.role {
                    Some(Role::Device) => aliased.push((ident.clone(), "Device")),
                    Some(Role::Float) => aliased.push((ident.clone(), "Float")),
                    _ => {}
                }
                if leaf && matches!(role, Role::Device | Role::Float | Role::Batch) {
                    let message = "a move cannot change a `leaf`'s type: use `AnyDevice` or `AnyDType` inside it, \
                                   or mark this parameter `#[typetorch(fixed)]`";
                    errors.push(ident.span(), message);
                    role = Role::Fixed;
                }
                Param {
                    ident: ident.clone(),
                    role,
                    declaration: quote!(#ident),
                    argument: quote!(#ident),
                }
            }
            GenericParam::Const(syn::ConstParam { attrs, ident, ty, .. }) => {
                Attrs::parse(attrs, Place::OtherParameter, errors);
                let declaration = quote!(const #ident: #ty);
                Param {
                    ident: ident.clone(),
                    role: Role::Value,
                    declaration,
                    argument: quote!(#ident),
                }
            }
            GenericParam::Lifetime(syn::LifetimeParam { attrs, lifetime, .. }) => {
                Attrs::parse(attrs, Place::OtherParameter, errors);
                let tokens = quote!(#lifetime);
                Param {
                    ident: lifetime.ident.clone(),
                    role: Role::Value,
                    declaration: tokens.clone(),
                    argument: tokens,
                }
            }
        };
        let params = input.generics.params.iter().map(param).collect();
        for (ident, name) in aliased {
            let mut bounds =
                predicates.iter_mut().filter_map(|predicate| predicate.simple.as_mut());
            if let Some((_, bound)) = bounds.find(|(subject, bound)| {
                *subject == ident && !ALWAYS.contains(&&**bound) && !bound.ends_with("<>")
            }) {
                *bound = name.into();
            }
        }
        Self { params, predicates, item: input.ident.clone() }
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Ident> + Clone {
        self.params.iter().filter(move |param| param.role == role).map(|param| &param.ident)
    }

    /// The parameters that some operation replaces.
    pub fn changing(&self) -> impl Iterator<Item = &Param> + Clone {
        self.params.iter().filter(|param| !matches!(param.role, Role::Fixed | Role::Value))
    }

    /// The parameters for an impl, each followed by a comma.
    pub fn declarations(&self) -> TokenStream {
        let declarations = self.params.iter().map(|param| &param.declaration);
        quote!(#(#declarations,)*)
    }

    /// The item's type and its predicates, each followed by a comma, with some parameters replaced.
    pub fn instance(
        &self,
        replace: impl Fn(&Param) -> Option<TokenStream>,
    ) -> (TokenStream, TokenStream) {
        let item = &self.item;
        let arguments = self
            .params
            .iter()
            .map(|param| replace(param).unwrap_or_else(|| param.argument.clone()));
        let ty = quote!(#item<#(#arguments),*>);
        let predicates = self.predicates.iter().map(|predicate| &predicate.tokens);
        let predicates = substitute(quote!(#(#predicates,)*), &mut |ident| match ident {
            _ if ident == "Self" => Some(ty.clone()),
            _ => self.changing().find(|param| param.ident == *ident).and_then(&replace),
        });
        (ty, predicates)
    }

    /// Whether the item's bounds surely hold on every device and in every dtype.
    pub fn is_expressible(&self) -> bool {
        let own_type = Ident::new("Self", self.item.span());
        let survives = |predicate: &Predicate, param: &Param| match &predicate.simple {
            Some((subject, bound)) if *subject == param.ident => match param.role {
                Role::Device => {
                    ALWAYS.contains(&&**bound)
                        || ["Device", "Display", "Eq", "Hash"].contains(&&**bound)
                }
                Role::Float => {
                    ALWAYS.contains(&&**bound)
                        || ["Float", "Numeric", "DType", "Default", "'static"].contains(&&**bound)
                }
                _ => ["ToDevice", "Sized"].contains(&&**bound),
            },
            _ => mention(&predicate.tokens, &param.ident)
                .or(mention(&predicate.tokens, &own_type))
                .is_none(),
        };
        let mut moved = self.changing().filter(|param| param.role != Role::Batch);
        moved.all(|param| self.predicates.iter().all(|predicate| survives(predicate, param)))
    }
}

fn role(ident: &Ident, attrs: &Attrs, predicates: &[Predicate], fields: &[&Type]) -> Role {
    let simple = || predicates.iter().filter_map(|predicate| predicate.simple.as_ref());
    let bounded = |names: &[&str]| {
        simple().any(|(subject, bound)| subject == ident && names.contains(&&**bound))
    };
    match attrs.role {
        Some(role) => role,
        None if let Some(&(role, _)) = ROLES.iter().find(|(_, names)| bounded(names)) => role,
        None if fields.iter().any(|ty| holds(ty, ident)) => Role::Module,
        None => Role::Fixed,
    }
}

fn predicates(generics: &syn::Generics) -> Vec<Predicate> {
    let mut all = Vec::new();
    let mut other = Vec::new();
    let mut add = |subject: TokenStream, param: Option<&Ident>, bound: &TypeParamBound| {
        let name = match bound {
            TypeParamBound::Trait(bound) => bound.path.segments.last().map(|last| {
                format!("{}{}", last.ident, if last.arguments.is_none() { "" } else { "<>" })
            }),
            other => Some(other.to_token_stream().to_string()),
        };
        // Values are rebuilt, so they are sized whatever the item allows.
        if !bound.to_token_stream().to_string().starts_with('?') {
            all.push(Predicate {
                tokens: quote!(#subject: #bound),
                simple: param.cloned().zip(name),
            });
        }
    };
    for param in generics.type_params() {
        param
            .bounds
            .iter()
            .for_each(|bound| add(param.ident.to_token_stream(), Some(&param.ident), bound));
    }
    for syn::LifetimeParam { lifetime, bounds, .. } in generics.lifetimes() {
        other.push(quote!(#lifetime: #bounds));
    }
    for predicate in generics.where_clause.iter().flat_map(|clause| &clause.predicates) {
        if let WherePredicate::Type(syn::PredicateType { lifetimes, bounded_ty, bounds, .. }) =
            predicate
        {
            let param = generics
                .type_params()
                .map(|param| &param.ident)
                .find(|ident| is_parameter(bounded_ty, ident));
            bounds.iter().for_each(|bound| add(quote!(#lifetimes #bounded_ty), param, bound));
        } else {
            other.push(predicate.to_token_stream());
        }
    }
    all.extend(other.into_iter().map(|tokens| Predicate { tokens, simple: None }));
    all
}
