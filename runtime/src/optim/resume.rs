//! Readies an optimizer for a load: it takes on the state that the file has, and no other settings.

use serde_json::{Map, Value};
use tch::Kind;

use super::state::{OptimizerState, ParamState, Precision, Treatment, Undo, under};
use crate::error::printable;
use crate::error::{Error, ErrorKind, Result};
use crate::tree::{Content, FileContents, LazyState, Path};

impl LazyState for OptimizerState {
    fn prepare(&mut self, at: &Path<'_>, file: &dyn FileContents) -> Result<()> {
        let settings = at.key("settings");
        let stored = file.bytes(&settings)?;
        if let Some(stored) = &stored {
            compare(stored, &self.settings.json).map_err(|error| error.at(settings))?;
        }
        let undo =
            self.undo.insert(Undo { replaced: Vec::new(), file_has_settings: stored.is_some() });
        let (loading, state) =
            (matches!(file.content(&at.key("lr")), Content::Stored(_)), at.key("state"));
        for (position, slot) in self.slots.iter_mut().enumerate() {
            let Treatment::Train(rule) = slot.treatment else { continue };
            let at = under(&state, &slot.path);
            let contents = ["step", "momentum_buffer", "exp_avg", "exp_avg_sq", "remainder"]
                .map(|name| file.content(&at.key(name)));
            let state = if contents.iter().any(|content| matches!(content, Content::Stored(_))) {
                let kind = if contents.contains(&Content::Stored(Kind::Double)) {
                    Kind::Double
                } else {
                    Kind::Float
                };
                let precision =
                    Precision { kind, remainder: matches!(contents[4], Content::Stored(_)) };
                if slot.state.as_ref().is_some_and(|state| state.precision == precision) {
                    continue;
                }
                Some(
                    ParamState::new(&slot.layout, &self.settings.rules[rule], precision)
                        .map_err(|error| error.at(at))?,
                )
            } else if loading && contents[0] == Content::Absent {
                // The parameter had taken no step when the file was saved.
                None
            } else {
                continue;
            };
            undo.replaced.push((position, std::mem::replace(&mut slot.state, state)));
        }
        Ok(())
    }

    fn finish(&mut self, loaded: bool) {
        self.is_loaded |= loaded;
        for (position, state) in
            self.undo.take().filter(|_| !loaded).into_iter().flat_map(|undo| undo.replaced)
        {
            self.slots[position].state = state;
        }
        self.slots
            .iter_mut()
            .filter(|slot| slot.layout.elsewhere)
            .for_each(|slot| slot.state = None);
    }
}

/// Fails if two texts of settings differ, and names the first setting that does.
fn compare(stored: &[u8], own: &str) -> Result<()> {
    let parse = |text: &[u8]| {
        serde_json::from_slice::<Map<String, Value>>(text).map_err(|error| {
            Error::new(ErrorKind::Checkpoint, format!("these are no optimizer's settings: {error}"))
        })
    };
    let (stored, own) = (parse(stored)?, parse(own.as_bytes())?);
    let mut names =
        ["optimizer"].into_iter().chain(own.keys().chain(stored.keys()).map(String::as_str));
    let Some(name) = names.find(|&name| stored.get(name) != own.get(name)) else { return Ok(()) };
    let [stored, own] = [&stored, &own].map(|settings| settings.get(name).unwrap_or(&Value::Null));
    let message = format!(
        "`{name}` is {stored} in the file, and {own} here: build the optimizer as it was built then, or \
         `ignore` this key to go on with the new settings"
    );
    Err(Error::new(ErrorKind::Checkpoint, printable(&message).to_string()))
}
