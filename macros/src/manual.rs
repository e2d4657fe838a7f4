//! Reads a page of the manual for rustdoc.

use std::{env, fs, path::Path};

use syn::LitStr;

/// The page `docs/NAME.md` of the crate that is being documented. Its links to other pages lead to
/// the modules of `manual`, and those to other files of the repository become plain text.
pub fn page(name: &LitStr) -> syn::Result<LitStr> {
    let root = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default();
    let text = fs::read_to_string(Path::new(&root).join(format!("docs/{}.md", name.value())));
    let text = text.map_err(|error| syn::Error::new(name.span(), error))?;
    let (mut page, mut rest) = (String::new(), text.as_str());
    while let Some((before, after)) = rest.split_once("](")
        && let Some((before, label)) = before.rsplit_once('[')
        && let Some((target, after)) = after.split_once(')')
    {
        page += before.trim_end_matches('!');
        page += &match target.split_once(".md") {
            _ if target.starts_with('#') || target.contains("://") => {
                format!("[{label}]({target})")
            }
            Some((name, anchor)) if !name.contains('/') => {
                format!("[{label}](crate::manual::{}{anchor})", name.replace('-', "_"))
            }
            _ => label.into(),
        };
        rest = after;
    }
    Ok(LitStr::new(&(page + rest), name.span()))
}
