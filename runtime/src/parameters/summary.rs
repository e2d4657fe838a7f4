//! The table that `summary()` prints.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::dtype;
use crate::error::Result;
use crate::error::printable;
use crate::tree::TensorEntry;

/// A table of a model's tensors, for printing.
///
/// Numbered layers that are alike share their rows, as in `h.{0..=47}.ln_1.weight`.
#[derive(Clone, PartialEq, Eq)]
pub struct Summary {
    lines: Vec<Line>,
    trainable: usize,
    frozen: usize,
    buffers: usize,
    /// The bytes in each place, in the order of the fields.
    memory: Vec<(String, usize)>,
}

#[derive(Clone, PartialEq, Eq)]
struct Line {
    path: Vec<String>,
    /// Shape, dtype, device and role.
    cells: [String; 4],
    /// The path that a tie or a view leads to.
    link: Vec<String>,
    elements: usize,
}

impl Summary {
    pub(super) fn new(rows: &[TensorEntry]) -> Result<Self> {
        let mut summary =
            Self { lines: Vec::new(), trainable: 0, frozen: 0, buffers: 0, memory: Vec::new() };
        rows.iter().try_for_each(|row| summary.add(row, rows))?;
        summary.lines = fold(summary.lines);
        Ok(summary)
    }

    fn add(&mut self, row: &TensorEntry, rows: &[TensorEntry]) -> Result<()> {
        let meta = row.meta()?;
        let (device, place) = match meta.origin().map(|origin| origin.file().is_some()) {
            Some(true) => ("file".into(), "in a file".into()),
            Some(false) => ("none".into(), "not allocated".into()),
            None => (row.device.to_string(), format!("on {}", row.device)),
        };
        let kind = meta.kind()?;
        let shared = row.tie.map(|to| ("tied to ", to)).or(row.view_of.map(|of| ("view of ", of)));
        let elements = if shared.is_some() { 0 } else { meta.elements as usize };
        let (role, total) = match (row.parameter, meta.trainable, row.transient) {
            (true, true, _) => ("trainable", &mut self.trainable),
            (true, false, _) => ("frozen", &mut self.frozen),
            (false, _, false) => ("buffer", &mut self.buffers),
            (false, _, true) => ("transient", &mut self.buffers),
        };
        *total += elements;
        let bytes = elements.saturating_mul(kind.elt_size_in_bytes());
        match self.memory.iter_mut().find(|(known, _)| *known == place) {
            Some((_, sum)) => *sum += bytes,
            None => self.memory.push((place, bytes)),
        }
        let segments = |row: &TensorEntry| row.path.split('.').map(printable).collect();
        let role = shared.map_or(role, |(relation, _)| relation).into();
        self.lines.push(Line {
            path: segments(row),
            link: shared.map_or(Vec::new(), |(_, other)| segments(&rows[other])),
            cells: [format!("{:?}", meta.sizes()), dtype::name(kind), device, role],
            elements,
        });
        Ok(())
    }
}

impl Line {
    fn depth(&self) -> usize {
        self.path.len().max(self.link.len())
    }

    /// The segments of the path and of the link at `position`.
    fn segments(&self, position: usize) -> [Option<String>; 2] {
        [&self.path, &self.link].map(|segments| segments.get(position).cloned())
    }

    /// Changes a segment of the path, and of a link that stays within the same layer.
    fn rename(&mut self, position: usize, segment: &str) {
        if self.link.get(position) == self.path.get(position) {
            self.link[position] = segment.into();
        }
        self.path[position] = segment.into();
    }
}

/// A line, with codes that stand for its parts, so that a comparison takes one step at any depth.
struct Coded {
    line: Line,
    /// For each position, the segments before it.
    heads: Vec<usize>,
    /// The cells, and the segments after the position that is being folded.
    tail: usize,
}

/// Merges the rows that differ only in a number, from the last segment to the first.
fn fold(lines: Vec<Line>) -> Vec<Line> {
    let mut codes = FxHashMap::default();
    // The code for what `code` stands for, followed by `texts`. 0 stands for nothing.
    let mut append = |code: usize, texts: [Option<String>; 2]| {
        let new = codes.len() + 1;
        *codes.entry((code, texts)).or_insert(new)
    };
    let depth = lines.iter().map(Line::depth).max().unwrap_or(0);
    let mut lines = Vec::from_iter(lines.into_iter().map(|line| {
        let mut heads = vec![0];
        for position in 0..line.path.len() {
            heads.push(append(heads[position], line.segments(position)));
        }
        let tail = line.cells.iter().fold(0, |code, cell| append(code, [Some(cell.clone()), None]));
        Coded { line, heads, tail }
    }));
    for position in (0..depth).rev() {
        lines = fold_at(lines, position);
        for coded in lines.iter_mut().filter(|coded| position < coded.line.depth()) {
            coded.tail = append(coded.tail, coded.line.segments(position));
        }
    }
    lines.into_iter().map(|coded| coded.line).collect()
}

/// Merges the rows that differ only in the number at the segment `position`, into the first of them.
fn fold_at(lines: Vec<Coded>, position: usize) -> Vec<Coded> {
    let mut folded = Vec::<(Coded, Vec<usize>)>::new();
    let mut places = FxHashMap::default();
    for coded in lines {
        let [own, linked] = coded.line.segments(position);
        let Some(number) = own.as_ref().and_then(|segment| segment.parse().ok()) else {
            folded.push((coded, Vec::new()));
            continue;
        };
        let rest = (coded.heads[position], (linked != own).then_some(linked), coded.tail);
        let place = *places.entry(rest).or_insert(folded.len());
        match folded.get_mut(place) {
            Some((first, numbers)) => {
                first.line.elements += coded.line.elements;
                numbers.push(number);
            }
            None => folded.push((coded, vec![number])),
        }
    }
    let name = |(mut coded, numbers): (Coded, Vec<usize>)| {
        if numbers.len() > 1 {
            coded.line.rename(position, &format!("{{{}}}", series(&numbers)));
        }
        coded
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
pub(crate) fn size(bytes: u64) -> String {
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
        let mut printed =
            vec![["path", "shape", "dtype", "device", "elements", "role"].map(String::from)];
        for Line { path, cells, link, elements } in &self.lines {
            let [shape, dtype, device, role] = cells.clone();
            let role = role + &link.join(".");
            printed.push([path.join("."), shape, dtype, device, grouped(*elements), role]);
        }
        let width = |column: usize| printed.iter().map(|line| line[column].chars().count()).max();
        let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|column| width(column).unwrap_or(0).min(120));
        for [path, shape, dtype, device, elements, role] in &printed {
            writeln!(f, "{path:a$}  {shape:b$}  {dtype:c$}  {device:d$}  {elements:>e$}  {role}")?;
        }
        let [all, trainable, frozen, buffers] =
            [self.trainable + self.frozen, self.trainable, self.frozen, self.buffers].map(grouped);
        write!(
            f,
            "parameters: {all} ({trainable} trainable, {frozen} frozen); buffers: {buffers}"
        )?;
        for (index, (place, bytes)) in self.memory.iter().enumerate() {
            let lead = if index == 0 { "\nmemory:" } else { "," };
            write!(f, "{lead} {} {place}", size(*bytes as u64))?;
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
