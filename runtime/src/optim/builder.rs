//! An optimizer's settings, and which parameters they apply to.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde_json::json;

use super::state::{OptimizerState, ParamSlot, Settings, StateLayout, Treatment};
use super::{Adam, AdamW, Sgd};
use crate::Parameters;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::fused::{Hyperparameters, Method};
use crate::tree::pattern::Pattern;
use crate::tree::{Node, Path, Role, repeated_path, table};

/// The settings of an optimizer of the type `O`. They have PyTorch's meanings and defaults.
///
/// ```
/// use typetorch::{Cpu, nn::Linear, optim::{AdamW, Group}};
///
/// let model = Linear::<4, 2, Cpu>::new(Cpu);
/// let no_decay = Group::new("bias").weight_decay(0.0);
/// let optimizer = AdamW::builder(3e-4).betas(0.9, 0.95).group(no_decay).build(&model)?;
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// [`build`](Self::build) refuses a setting that is out of range, and a pattern that matches nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder<O> {
    rule: Hyperparameters,
    groups: Vec<Group>,
    excluded: Vec<String>,
    wrap: fn(OptimizerState) -> O,
}

/// Other settings for the parameters whose paths match a pattern.
///
/// A parameter takes what every group that matches it sets, and the later group wins. A tie
/// matches by any of its paths.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias("param_groups"))]
pub struct Group {
    pattern: String,
    lr_scale: Option<f64>,
    weight_decay: Option<f64>,
}

impl Group {
    /// The parameters that `pattern` matches, as in [`Parameters::freeze`].
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), lr_scale: None, weight_decay: None }
    }

    /// They learn at this multiple of the optimizer's rate, also after that changes.
    pub fn lr_scale(self, factor: f64) -> Self {
        Self { lr_scale: Some(factor), ..self }
    }

    /// They have this weight decay.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }
}

impl Builder<Sgd> {
    /// The share of the last update that carries over. The default is 0.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// The share of each gradient but the first that the momentum leaves out. The default is 0.
    pub fn dampening(mut self, dampening: f64) -> Self {
        self.rule.dampening = dampening;
        self
    }

    /// Uses Nesterov's momentum.
    pub fn nesterov(mut self) -> Self {
        self.rule.nesterov = true;
        self
    }
}

macro_rules! adam_settings {
    ($($optimizer:ty)*) => {$(
        impl Builder<$optimizer> {
            /// How slowly the averages of the gradient and of its square change. The defaults are
            /// 0.9 and 0.999.
            pub fn betas(mut self, first: f64, second: f64) -> Self {
                (self.rule.beta1, self.rule.beta2) = (first, second);
                self
            }

            /// Added to the denominator. The default is `1e-8`.
            pub fn eps(mut self, eps: f64) -> Self {
                self.rule.eps = eps;
                self
            }
        }
    )*};
}
adam_settings!(Adam AdamW);

impl<O> Builder<O> {
    pub(super) fn new(method: Method, lr: f64, wrap: fn(OptimizerState) -> O) -> Self {
        let rule = Hyperparameters {
            lr,
            weight_decay: if method == Method::AdamW { 0.01 } else { 0.0 },
            beta1: 0.9,
            beta2: 0.999,
            eps: 1e-8,
            momentum: 0.0,
            dampening: 0.0,
            method,
            nesterov: false,
        };
        Self { rule, groups: Vec::new(), excluded: Vec::new(), wrap }
    }

    /// The weight decay. The default is 0.01 for [`AdamW`], and 0 for the others.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.rule.weight_decay = decay;
        self
    }

    /// Gives some parameters other settings.
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    /// Never updates the parameters that `pattern` matches, and keeps no state for them.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.excluded.push(pattern.into());
        self
    }

    /// Makes the optimizer, for each parameter of `model`, frozen or not. A parameter gets its
    /// state at its first step.
    ///
    /// A setting out of range and a pattern that matches nothing are errors.
    pub fn build<M: Parameters + ?Sized>(&self, model: &M) -> Result<O> {
        self.check()?;
        let (mut slots, positions) = list_slots(model)?;
        let mut rules = vec![Hyperparameters { lr: 1.0, ..self.rule }];
        for group in &self.groups {
            for slot in matching(&group.pattern, &slots)? {
                let Treatment::Train(old) = slots[slot].treatment else { continue };
                let lr = group.lr_scale.unwrap_or(rules[old].lr);
                let weight_decay = group.weight_decay.unwrap_or(rules[old].weight_decay);
                let rule = Hyperparameters { lr, weight_decay, ..self.rule };
                let known = rules.iter().position(|known| *known == rule);
                slots[slot].treatment = Treatment::Train(known.unwrap_or(rules.len()));
                rules.extend(known.is_none().then_some(rule));
            }
        }
        for pattern in &self.excluded {
            for slot in matching(pattern, &slots)? {
                (slots[slot].treatment, slots[slot].is_parameter) = (Treatment::Excluded, false);
            }
        }
        let mut for_part = false;
        model.walk(&Path::ROOT, &mut |_, node| {
            for_part |= matches!(node, Node::Unselected);
            Ok(())
        })?;
        let settings = Arc::new(Settings { rules, positions, json: self.to_json(), for_part });
        Ok((self.wrap)(OptimizerState {
            lr: self.rule.lr.into(),
            slots,
            settings,
            undo: None,
            is_loaded: false,
        }))
    }

    /// Every setting but the learning rate, which may change and is stored by itself.
    fn to_json(&self) -> String {
        let rule = &self.rule;
        let group = |group: &Group| json!({ "lr_scale": group.lr_scale, "pattern": group.pattern, "weight_decay": group.weight_decay });
        let mut settings = match rule.method {
            Method::Sgd => {
                json!({ "dampening": rule.dampening, "momentum": rule.momentum, "nesterov": rule.nesterov })
            }
            Method::Adam | Method::AdamW => {
                json!({ "betas": [rule.beta1, rule.beta2], "eps": rule.eps })
            }
        };
        settings["exclude"] = json!(self.excluded);
        settings["groups"] = self.groups.iter().map(group).collect();
        settings["optimizer"] = json!(format!("{:?}", rule.method));
        settings["weight_decay"] = json!(rule.weight_decay);
        // A program can turn on serde_json's own order of keys.
        settings.sort_all_objects();
        settings.to_string()
    }

    fn check(&self) -> Result<()> {
        let Hyperparameters { beta1, beta2, momentum, dampening, nesterov, .. } = self.rule;
        expect_non_negative("learning rate", self.rule.lr)?;
        expect_non_negative("weight decay", self.rule.weight_decay)?;
        expect_non_negative("`eps`", self.rule.eps)?;
        expect_non_negative("momentum", momentum)?;
        expect_non_negative("dampening", dampening)?;
        for group in &self.groups {
            let named = |setting| format!("{setting} of the group `{}`", group.pattern);
            expect_non_negative(&named("`lr_scale`"), group.lr_scale.unwrap_or(1.0))?;
            expect_non_negative(&named("weight decay"), group.weight_decay.unwrap_or(0.0))?;
        }
        if ![beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err(invalid(format!(
                "the betas must be at least 0 and under 1, but are {beta1} and {beta2}"
            )));
        }
        if nesterov && (momentum == 0.0 || dampening != 0.0) {
            return Err(invalid("`nesterov()` needs a momentum, and no dampening"));
        }
        Ok(())
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub(super) fn expect_non_negative(setting: &str, value: f64) -> Result<()> {
    if value >= 0.0 && value.is_finite() {
        return Ok(());
    }
    Err(invalid(format!("the {setting} must be finite and not negative, but is {value}")))
}

/// A slot without state for each leaf that is not typed as a plain tensor, and each one's position.
fn list_slots<M: Parameters + ?Sized>(
    model: &M,
) -> Result<(Vec<ParamSlot>, FxHashMap<String, usize>)> {
    let (rows, mut slots, mut positions) = (table(model)?, Vec::new(), FxHashMap::default());
    // The slot of each tensor, by its first row.
    let mut owners = vec![None; rows.len()];
    for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.declared.role != Role::Tensor)
    {
        if positions.insert(row.path.clone(), slots.len()).is_some() {
            return Err(repeated_path(&row.path));
        }
        let (meta, owner) =
            (row.meta()?, *owners[row.tie.unwrap_or(index)].get_or_insert(slots.len()));
        let treatment =
            if owner == slots.len() { Treatment::Train(0) } else { Treatment::Tied(owner) };
        meta.note().inspect(|note| note.set_independent());
        let (is_parameter, layout) =
            (row.parameter && owner == slots.len(), StateLayout::of(&meta, row.device));
        slots.push(ParamSlot {
            path: row.path.clone(),
            treatment,
            is_parameter,
            layout,
            state: None,
        });
    }
    if slots.is_empty() {
        return Err(invalid(
            "the model has no parameter to train: a weight's type must be `Parameter`",
        ));
    }
    Ok((slots, positions))
}

/// The positions of the slots that own a path that `pattern` matches. There is at least one.
fn matching(pattern: &str, slots: &[ParamSlot]) -> Result<Vec<usize>> {
    let pattern = Pattern::new(pattern);
    let matched = slots.iter().enumerate().filter(|(_, slot)| pattern.covers(&slot.path));
    let owners = matched
        .map(|(own, slot)| if let Treatment::Tied(owner) = slot.treatment { owner } else { own });
    let owners: Vec<_> = owners.collect();
    if owners.is_empty() {
        return Err(pattern.unmatched("parameter", slots.iter().map(|slot| &*slot.path)));
    }
    Ok(owners)
}
