//! The table that `summary()` prints.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::dtype;
use crate::error::Result;
use crate::inventory::Entry;
use crate::pattern::printable;

/// A table of a model's tensors, for printing.
///
/// Numbered layers that are alike share their rows, as in `h.{0..=47}.ln_1.weight`.
#[derive(Clone, PartialEq, Eq)]
pub struct Summary {
    rows: Vec<Row>,
    trainable: usize,
    frozen: usize,
    buffers: usize,
    /// The bytes on each device, in the order of the fields.
    memory: Vec<(String, usize)>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Row {
    path: Vec<String>,
    /// Shape, dtype, device and role.
    cells: [String; 4],
    /// The path that a tie or a view leads to.
    link: Vec<String>,
    elements: usize,
}

impl Summary {
    pub(super) fn new(entries: &[Entry]) -> Result<Self> {
        let mut summary =
            Self { rows: Vec::new(), trainable: 0, frozen: 0, buffers: 0, memory: Vec::new() };
        entries.iter().try_for_each(|entry| summary.add(entry, entries))?;
        let depth = summary.rows.iter().map(|row| row.path.len()).max().unwrap_or(0);
        summary.rows = (0..depth).rev().fold(summary.rows, fold);
        Ok(summary)
    }

    fn add(&mut self, entry: &Entry, entries: &[Entry]) -> Result<()> {
        let facts = entry.facts()?;
        let (kind, device) = (facts.kind()?, entry.device.to_string());
        let shared =
            entry.tie.map(|to| ("tied to ", to)).or(entry.view_of.map(|of| ("view of ", of)));
        let elements = if shared.is_some() { 0 } else { facts.elements as usize };
        let (role, total) = match (entry.parameter, facts.trainable, entry.transient) {
            (true, true, _) => ("trainable", &mut self.trainable),
            (true, false, _) => ("frozen", &mut self.frozen),
            (false, _, false) => ("buffer", &mut self.buffers),
            (false, _, true) => ("transient", &mut self.buffers),
        };
        *total += elements;
        let bytes = elements.saturating_mul(kind.elt_size_in_bytes());
        match self.memory.iter_mut().find(|(known, _)| *known == device) {
            Some((_, sum)) => *sum += bytes,
            None => self.memory.push((device.clone(), bytes)),
        }
        let segments = |entry: &Entry| entry.path.split('.').map(printable).collect();
        let role = shared.map_or(role, |(relation, _)| relation).into();
        self.rows.push(Row {
            path: segments(entry),
            link: shared.map_or(Vec::new(), |(_, other)| segments(&entries[other])),
            cells: [format!("{:?}", facts.sizes()), dtype::name(kind), device, role],
            elements,
        });
        Ok(())
    }
}

impl Row {
    /// Changes a segment of the path, and of a link that stays within the same layer.
    fn rename(&mut self, position: usize, segment: &str) {
        if self.link.get(position) == self.path.get(position) {
            self.link[position] = segment.into();
        }
        self.path[position] = segment.into();
    }
}

/// Merges the rows that differ only in the number at the segment `position`, into the first of them.
fn fold(rows: Vec<Row>, position: usize) -> Vec<Row> {
    let mut folded = Vec::<(Row, Vec<usize>)>::new();
    let mut places = FxHashMap::default();
    for row in rows {
        let Some(number) = row.path.get(position).and_then(|segment| segment.parse().ok()) else {
            folded.push((row, Vec::new()));
            continue;
        };
        let mut rest = Row { elements: 0, ..row.clone() };
        rest.rename(position, "");
        let place = *places.entry(rest).or_insert(folded.len());
        match folded.get_mut(place) {
            Some((first, numbers)) => {
                first.elements += row.elements;
                numbers.push(number);
            }
            None => folded.push((row, vec![number])),
        }
    }
    let name = |(mut row, numbers): (Row, Vec<usize>)| {
        if numbers.len() > 1 {
            row.rename(position, &format!("{{{}}}", series(&numbers)));
        }
        row
    };
    folded.into_iter().map(name).collect()
}

/// As in `0..=47`, `0,2,..,46` or `0..=2,7`.
fn series(numbers: &[usize]) -> String {
    if let [first, second, _, .., last] = *numbers
        && let Some(step @ 2..) = second.checked_sub(first)
        && numbers.windows(2).all(|pair| pair[1].checked_sub(pair[0]) == Some(step))
    {
        return format!("{first},{second},..,{last}");
    }
    let runs = numbers.chunk_by(|a, b| b.checked_sub(*a) == Some(1)).map(|run| match run {
        [first, .., last] => format!("{first}..={last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// As in `1,234,567`.
fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// As in `312.5 MiB`.
fn size(bytes: usize) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) as usize {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines =
            vec![["path", "shape", "dtype", "device", "elements", "role"].map(String::from)];
        for Row { path, cells, link, elements } in &self.rows {
            let [shape, dtype, device, role] = cells.clone();
            let role = role + &link.join(".");
            lines.push([path.join("."), shape, dtype, device, grouped(*elements), role]);
        }
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|column| width(column).unwrap_or(0).min(120));
        for [path, shape, dtype, device, elements, role] in &lines {
            writeln!(f, "{path:a$}  {shape:b$}  {dtype:c$}  {device:d$}  {elements:>e$}  {role}")?;
        }
        let [all, trainable, frozen, buffers] =
            [self.trainable + self.frozen, self.trainable, self.frozen, self.buffers].map(grouped);
        write!(
            f,
            "parameters: {all} ({trainable} trainable, {frozen} frozen); buffers: {buffers}"
        )?;
        for (index, (device, bytes)) in self.memory.iter().enumerate() {
            let lead = if index == 0 { "\nmemory:" } else { "," };
            write!(f, "{lead} {} on {device}", size(*bytes))?;
        }
        Ok(())
    }
}

/// Reads like `Display`, so that `dbg!` shows the table.
impl fmt::Debug for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
