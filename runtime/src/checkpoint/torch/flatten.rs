//! Lists a pickle's tensors and plain values under dotted keys.

use super::pickle::{Id, MAX_VALUES, Pickle, Value};
use crate::checkpoint::header::MAX_LEN;
use crate::checkpoint::stored::Listing;

/// How deep containers may nest. That also ends a container that holds itself.
const MAX_DEPTH: usize = 64;

/// The start and the length in bytes of the storage with a key, or why there are none.
pub(super) type Locate<'a> = dyn FnMut(&str) -> Result<(u64, u64), String> + 'a;

pub(super) fn flatten(pickle: &Pickle, locate: &mut Locate<'_>) -> Result<Listing, String> {
    let mut walk = Walk { pickle, locate, listing: Listing::default(), visits: 0, text: 0 };
    walk.visit(pickle.root, "", 0)?;
    let mut listing = walk.listing;
    if let Some(name) = listing.passed_over.get("") {
        return Err(format!(
            "it holds a `{name}`, and nothing in a file is run: save the model's `state_dict()`"
        ));
    }
    listing.tensors.sort_by_key(|tensor| tensor.offset);
    Ok(listing)
}

struct Walk<'a, 'l> {
    pickle: &'a Pickle,
    locate: &'a mut Locate<'l>,
    listing: Listing,
    /// A value can be referred to many times, so these count the work, which the file's size does not bound.
    visits: usize,
    text: usize,
}

impl Walk<'_, '_> {
    fn spend(&mut self, text: &str) -> Result<(), String> {
        (self.visits, self.text) = (self.visits + 1, self.text + text.len());
        if self.visits > MAX_VALUES || self.text as u64 > MAX_LEN {
            return Err(format!(
                "it unfolds to more than {MAX_VALUES} values or {MAX_LEN} bytes of keys"
            ));
        }
        Ok(())
    }

    /// A number, a truth value or a string, as Python prints it.
    fn plain(&self, id: Id) -> Option<String> {
        match &self.pickle.values[id] {
            Value::Bool(value) => Some(if *value { "True" } else { "False" }.into()),
            Value::Integer(value) => Some(value.to_string()),
            Value::Float(value) => Some(format!("{value:?}")),
            Value::Text(text) => Some(text.clone()),
            _ => None,
        }
    }

    fn visit(&mut self, id: Id, key: &str, depth: usize) -> Result<(), String> {
        let pickle = self.pickle;
        self.spend(key)?;
        if depth > MAX_DEPTH {
            return Err(format!("its containers nest more than {MAX_DEPTH} deep"));
        }
        if let Some((storage, mut tensor)) = pickle.tensor(id) {
            // An entry with its shape takes about this much memory.
            self.text += 64 + 16 * tensor.shape.len() + storage.key.len();
            let (start, len) = (self.locate)(storage.key)?;
            if tensor.offset + tensor.bytes as u64 > len {
                return Err(format!("`{key}` reaches past the end of its storage"));
            }
            (tensor.key, tensor.offset) = (key.into(), start + tensor.offset);
            self.listing.tensors.push(tensor);
            return Ok(());
        }
        let name = match &pickle.values[id] {
            Value::List(items) => {
                return items.iter().enumerate().try_for_each(|(index, &item)| {
                    match pickle.values[item] {
                        // A long list of numbers, such as a history of losses, is not listed.
                        Value::Integer(_) | Value::Float(_) => self.spend(""),
                        _ => self.visit(item, &join(key, &index.to_string()), depth + 1),
                    }
                });
            }
            Value::Dict(items) => return self.entries(pairs(items), key, depth),
            Value::Call { callee, arguments, items } => match pickle.global(*callee) {
                Some(("collections", "OrderedDict" | "defaultdict")) => {
                    // Python 2 gave the entries as an argument.
                    let given = pickle.list(*arguments).and_then(|all| pickle.list(*all.first()?));
                    let given = given.unwrap_or_default().iter();
                    let given = given.map(|&entry| pickle.list(entry).unwrap_or_default());
                    return self.entries(given.chain(pairs(items)), key, depth);
                }
                name => name.map_or("object".into(), |(module, name)| format!("{module}.{name}")),
            },
            Value::Global(..) => "type".into(),
            Value::Persistent(_) => "torch.Storage".into(),
            Value::Other(name) => (*name).into(),
            _ => return Ok(()),
        };
        self.spend(&name)?;
        self.listing.passed_over.insert(key.into(), name);
        Ok(())
    }

    fn entries<'p>(
        &mut self,
        entries: impl Iterator<Item = &'p [Id]>,
        parent: &str,
        depth: usize,
    ) -> Result<(), String> {
        for entry in entries {
            self.spend("")?;
            let &[name, value] = entry else { continue };
            let key = join(parent, &self.plain(name).unwrap_or_else(|| "?".into()));
            match self.plain(value) {
                Some(text) => {
                    self.spend(&key).and_then(|()| self.spend(&text))?;
                    self.listing.metadata.insert(key, text);
                }
                None => self.visit(value, &key, depth + 1)?,
            }
        }
        Ok(())
    }
}

fn pairs(items: &[Id]) -> impl Iterator<Item = &[Id]> {
    items.as_chunks::<2>().0.iter().map(|pair| pair.as_slice())
}

fn join(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
}
