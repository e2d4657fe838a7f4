//! The derive that makes a struct or an enum a named axis.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Data, DataEnum, DeriveInput, Error, Fields, GenericParam, Generics, Ident, Path};
use syn::{Result, Type, parse_quote};

use crate::{attr, krate};

/// The `Axis` impl for `input`. After a mistake it is a run-time axis, so that nothing cascades.
pub(crate) fn derive(input: &DeriveInput) -> TokenStream {
    let mut errors = TokenStream::new();
    let given = crate_path(input).unwrap_or_else(|error| {
        errors.extend(error.into_compile_error());
        None
    });
    let krate = krate::path(given);
    let krate: Path = parse_quote!(#krate);

    let mut generics = input.generics.clone();
    let bounds = &mut generics.make_where_clause().predicates;
    for parameter in input.generics.type_params() {
        let name = &parameter.ident;
        bounds.push(parse_quote!(#name: #krate::rules::Single));
    }
    for parameter in input.generics.lifetimes() {
        let name = &parameter.lifetime;
        bounds.push(parse_quote!(#name: 'static));
    }
    let axis = Axis { input, generics, krate };
    let (size, more) = axis.size_and_impls().unwrap_or_else(|error| {
        errors.extend(error.into_compile_error());
        let krate = &axis.krate;
        (quote!(#krate::Dyn), TokenStream::new())
    });

    let (krate, name) = (&axis.krate, input.ident.unraw().to_string());
    let main = axis.implement(
        quote!(#krate::Axis),
        quote! {
            const NAME: &'static ::core::primitive::str = #name;
            type Size = #size;
            type IsBatch = #krate::__private::No;
        },
    );
    let concrete = (input.generics.params.is_empty())
        .then(|| axis.implement(quote!(#krate::rules::__private::Concrete), quote!()));
    quote!(#errors #main #concrete #more)
}

/// The path in `#[typetorch(crate = ..)]`.
fn crate_path(input: &DeriveInput) -> Result<Option<Path>> {
    let mut krate = None;
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("typetorch")) {
        attribute.parse_nested_meta(|meta| {
            if !meta.path.is_ident("crate") {
                return Err(meta.error("an axis takes only `#[typetorch(crate = path)]`"));
            }
            krate = Some(attr::parse_crate(meta.value()?)?);
            Ok(())
        })?;
    }
    Ok(krate)
}

struct Axis<'a> {
    input: &'a DeriveInput,
    /// The input's, with the bounds that an axis needs.
    generics: Generics,
    krate: Path,
}

impl Axis<'_> {
    fn implement(&self, name: TokenStream, items: TokenStream) -> TokenStream {
        let (parameters, arguments, bounds) = self.generics.split_for_impl();
        let ident = &self.input.ident;
        quote!(#[automatically_derived] impl #parameters #name for #ident #arguments #bounds { #items })
    }

    /// The axis without its name, and the further impls that its kind has.
    fn size_and_impls(&self) -> Result<(TokenStream, TokenStream)> {
        let (krate, generics) = (&self.krate, &self.input.generics);
        let mut values = generics.params.iter().filter(|p| !matches!(p, GenericParam::Type(_)));
        match (&self.input.data, values.next(), values.next()) {
            (Data::Union(_), ..) => {
                Err(Error::new(self.input.ident.span(), "a union cannot be an axis: use a struct"))
            }
            (Data::Struct(data), Some(GenericParam::Const(length)), None)
                if matches!(data.fields, Fields::Unit) =>
            {
                let length = &length.ident;
                Ok((quote!(#krate::Const<#length>), quote!()))
            }
            (_, Some(parameter), _) => {
                let message = "only a unit struct takes its length from a parameter, as in \
                               `struct Height<const N: usize>;`";
                Err(Error::new_spanned(parameter, message))
            }
            (Data::Struct(data), ..) if matches!(data.fields, Fields::Unit) => {
                Ok((quote!(#krate::Dyn), quote!()))
            }
            (Data::Struct(data), ..) => Ok(self.record(&data.fields)),
            (Data::Enum(data), ..) => self.variants(data),
        }
    }

    fn variants(&self, data: &DataEnum) -> Result<(TokenStream, TokenStream)> {
        for variant in &data.variants {
            if !variant.fields.is_empty() || variant.discriminant.is_some() {
                let message = "a variant of an axis stands for its position, so it has no fields \
                               and no number of its own";
                return Err(Error::new_spanned(variant, message));
            }
        }
        let (krate, count) = (&self.krate, data.variants.len());
        let (names, positions) = (data.variants.iter().map(|variant| &variant.ident), 0..count);
        let position = quote! {
            fn position(self) -> ::core::primitive::usize {
                match self { #(Self::#names {} => #positions,)* }
            }
        };
        Ok((
            quote!(#krate::Const<#count>),
            self.implement(quote!(#krate::rules::Variants), position),
        ))
    }

    fn record(&self, fields: &Fields) -> (TokenStream, TokenStream) {
        let krate = &self.krate;
        let mut singles = Singles(self.generics.type_params().map(|p| &p.ident).collect());
        let widths = fields.iter().map(|field| {
            let mut ty = field.ty.clone();
            singles.visit_type_mut(&mut ty);
            let width = quote!(#krate::rules::Width);
            quote_spanned!(field.ty.span()=> <#ty as #width>::WIDTH)
        });
        let widths: Vec<_> = widths.collect();
        let names =
            fields.members().map(|name| name.to_token_stream().to_string().replace("r#", ""));
        let record = self.implement(
            quote!(#krate::rules::Record),
            quote! {
                const FIELDS: &'static [(&'static ::core::primitive::str, ::core::primitive::usize)] =
                    &[#((#names, #widths)),*];
            },
        );
        let values = self.values(fields);
        let size = if widths.is_empty() { quote!(0) } else { quote!({ #(#widths)+* }) };
        (quote!(#krate::Const<#size>), quote!(#record #values))
    }

    /// The impls through which a record whose numbers all have one dtype goes to and from a tensor.
    fn values(&self, fields: &Fields) -> TokenStream {
        let (krate, ident) = (&self.krate, &self.input.ident);
        let (rules, core) = (quote!(#krate::rules), quote!(::core::primitive));
        let mut generics = self.generics.clone();
        generics.params.push(parse_quote!(__T: #krate::Elem));
        let bounds = fields.iter().map(|syn::Field { ty, .. }| -> syn::WherePredicate {
            parse_quote!(#ty: #rules::FromElements<__T>)
        });
        generics.make_where_clause().predicates.extend(bounds);
        let ((parameters, _, bounds), (_, arguments, _)) =
            (generics.split_for_impl(), self.generics.split_for_impl());
        let members: Vec<_> = fields.members().collect();
        quote! {
            #[automatically_derived]
            impl #parameters #rules::Nested<__T> for #ident #arguments #bounds {
                type Shape = (Self,);

                fn measure(_: ::core::option::Option<&Self>, sizes: &mut #rules::__private::Vec<#core::usize>) {
                    sizes.push(<Self as #rules::Width>::WIDTH);
                }

                fn flatten(&self, _: &[#core::usize], __elements: &mut #rules::__private::Vec<__T>)
                    -> ::core::result::Result<(), #rules::__private::Ragged>
                {
                    #(#rules::__private::put_field(&self.#members, __elements)?;)*
                    ::core::result::Result::Ok(())
                }
            }

            #[automatically_derived]
            impl #parameters #rules::FromElements<__T> for #ident #arguments #bounds {
                fn build(_: &[#core::usize], mut __elements: &[__T]) -> ::core::option::Option<Self> {
                    ::core::option::Option::Some(Self { #(#members: #rules::__private::take_field(&mut __elements)?),* })
                }
            }
        }
    }
}

/// Replaces these type parameters, which a constant may not mention, with a one-element type.
struct Singles<'a>(Vec<&'a Ident>);

impl VisitMut for Singles<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::Path(path) if self.0.iter().any(|&name| path.path.is_ident(name)) => {
                *ty = parse_quote!(::core::primitive::f32);
            }
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
