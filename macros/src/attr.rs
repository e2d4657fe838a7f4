//! Reads `#[typetorch(..)]` attributes, and reports each wrong, repeated or misplaced one.

use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::{Attribute, Ident, LitStr, Meta, Token};

use crate::errors::Errors;

/// What an attribute stands on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Item,
    Variant,
    Field,
    TypeParameter,
    OtherParameter,
}

/// Each key, where it belongs, and how it is written.
const KEYS: [(&str, Place, &str); 15] = [
    ("crate", Place::Item, "crate = path"),
    ("leaf", Place::Item, "leaf"),
    ("skip", Place::Field, "skip"),
    ("unchecked", Place::Field, "skip, unchecked"),
    ("rename", Place::Field, "rename = \"name\""),
    ("flatten", Place::Field, "flatten"),
    ("transient", Place::Field, "transient"),
    ("stored", Place::Field, "stored"),
    ("split", Place::Field, "split"),
    ("copy", Place::Field, "copy"),
    ("merge", Place::Field, "merge = \"rule\""),
    ("device", Place::TypeParameter, "device"),
    ("float", Place::TypeParameter, "float"),
    ("batch", Place::TypeParameter, "batch"),
    ("fixed", Place::TypeParameter, "fixed"),
];

impl Place {
    fn name(self) -> &'static str {
        match self {
            Self::Item => "the struct or enum",
            Self::Variant => "a variant",
            Self::Field => "a field",
            Self::TypeParameter => "a type parameter",
            Self::OtherParameter => "a const or lifetime parameter",
        }
    }

    /// What can be written here.
    fn advice(self) -> String {
        let keys: Vec<_> =
            KEYS.iter().filter(|key| key.1 == self).map(|key| format!("`{}`", key.2)).collect();
        match keys.split_last() {
            Some((last, others)) => {
                format!("{} takes {} or {last}", self.name(), others.join(", "))
            }
            None => format!("{} takes none", self.name()),
        }
    }
}

/// What happens to a generic parameter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Replaced by a move.
    Device,
    /// Replaced by a cast.
    Float,
    /// Replaced by a scatter or a gather.
    Batch,
    /// A sub-module, which changes as its own type says.
    Module,
    /// A type that nothing changes.
    Fixed,
    /// A const or a lifetime.
    Value,
}

/// What the attributes in one place say. Keys that belong elsewhere have their defaults.
#[derive(Default)]
pub struct Attrs {
    // On the item.
    pub krate: Option<syn::Path>,
    pub leaf: bool,
    // On a field.
    pub skip: bool,
    pub unchecked: bool,
    pub rename: Option<LitStr>,
    pub flatten: bool,
    pub transient: bool,
    pub stored: bool,
    pub split: bool,
    pub copy: bool,
    /// The name of a variant of the runtime's `Merge`.
    pub merge: Option<Ident>,
    // On a type parameter.
    pub role: Option<Role>,
    /// As they were written, for errors to point at.
    keys: Vec<Ident>,
}

impl Attrs {
    pub fn parse(attributes: &[Attribute], place: Place, errors: &mut Errors) -> Self {
        let mut attrs = Self::default();
        for attribute in
            attributes.iter().filter(|attribute| attribute.path().is_ident("typetorch"))
        {
            let parsed = match &attribute.meta {
                Meta::List(list) if !list.tokens.is_empty() => {
                    list.parse_args_with(|input: ParseStream| {
                        while !input.is_empty() {
                            errors.keep(attrs.parse_key(input, place));
                            skip_past_comma(input)?;
                        }
                        Ok(())
                    })
                }
                other => Err(syn::Error::new_spanned(
                    other,
                    format!("write `#[typetorch(..)]`: {}", place.advice()),
                )),
            };
            errors.keep(parsed);
        }
        attrs.refuse_conflicts(errors);
        attrs
    }

    fn parse_key(&mut self, input: ParseStream, place: Place) -> syn::Result<()> {
        let key = Ident::parse_any(input)
            .map_err(|error| syn::Error::new(error.span(), place.advice()))?;
        let refuse = |message: String| syn::Error::new(key.span(), message);
        let Some(&(name, home, form)) = KEYS.iter().find(|(name, ..)| key == name) else {
            return Err(refuse(format!("unknown typetorch attribute `{key}`: {}", place.advice())));
        };
        if home != place {
            return Err(refuse(format!(
                "`{name}` belongs on {}, not on {}",
                home.name(),
                place.name()
            )));
        }
        if self.keys.contains(&key) {
            return Err(refuse(format!("`{name}` is given twice: remove one")));
        }
        let malformed = || refuse(format!("write `#[typetorch({form})]`"));
        let equals = || input.parse::<Token![=]>();
        match name {
            "rename" => {
                self.rename = Some(equals().and_then(|_| input.parse()).map_err(|_| malformed())?)
            }
            "merge" => {
                let rule = equals().and_then(|_| input.parse()).map_err(|_| malformed())?;
                self.merge = Some(parse_merge(&rule)?)
            }
            "crate" => {
                self.krate =
                    Some(equals().and_then(|_| parse_crate(input)).map_err(|_| malformed())?)
            }
            "leaf" => self.leaf = true,
            "skip" => self.skip = true,
            "unchecked" => self.unchecked = true,
            "flatten" => self.flatten = true,
            "transient" => self.transient = true,
            "stored" => self.stored = true,
            "split" => self.split = true,
            "copy" => self.copy = true,
            "device" => self.role = Some(Role::Device),
            "float" => self.role = Some(Role::Float),
            "batch" => self.role = Some(Role::Batch),
            _ => self.role = Some(Role::Fixed),
        }
        if !(input.is_empty() || input.peek(Token![,])) {
            return Err(malformed());
        }
        self.keys.push(key);
        Ok(())
    }

    fn refuse_conflicts(&self, errors: &mut Errors) {
        const EXCLUSIVE: [&[&str]; 7] = [
            &["skip", "rename", "flatten"],
            &["skip", "split"],
            &["split", "copy"],
            &["stored", "skip", "split", "flatten"],
            &["stored", "transient", "merge"],
            &["skip", "transient", "merge"],
            &["device", "float", "batch", "fixed"],
        ];
        for group in EXCLUSIVE {
            let mut given = self.keys.iter().filter(|key| group.iter().any(|name| *key == name));
            if let (Some(first), Some(second)) = (given.next(), given.next()) {
                errors.push(second.span(), format!("`{second}` contradicts `{first}`: remove one"));
            }
        }
        if let Some(key) = self.keys.iter().find(|key| *key == "unchecked" && !self.skip) {
            errors.push(
                key.span(),
                "`unchecked` qualifies `skip`: write `#[typetorch(skip, unchecked)]`",
            );
        }
        if let Some(name) =
            self.rename.as_ref().filter(|name| name.value().split('.').any(str::is_empty))
        {
            errors.push(
                name.span(),
                "a name cannot have an empty part; `#[typetorch(flatten)]` leaves a name out",
            );
        }
    }
}

fn parse_merge(rule: &LitStr) -> syn::Result<Ident> {
    let mut rules = ["Mean", "Sum", "Max", "Min", "First"].into_iter();
    match rules.find(|name| name.eq_ignore_ascii_case(rule.value().trim())) {
        Some(name) => Ok(Ident::new(name, rule.span())),
        None => Err(syn::Error::new(
            rule.span(),
            "the rules are `mean`, `sum`, `max`, `min` and `first`",
        )),
    }
}

/// A path, bare or, as serde has it, in quotes.
pub fn parse_crate(input: ParseStream) -> syn::Result<syn::Path> {
    if input.peek(LitStr) {
        input.parse::<LitStr>()?.parse()
    } else {
        syn::Path::parse_mod_style(input)
    }
}

fn skip_past_comma(input: ParseStream) -> syn::Result<()> {
    while !input.is_empty() && input.parse::<Option<Token![,]>>()?.is_none() {
        input.parse::<proc_macro2::TokenTree>()?;
    }
    Ok(())
}
