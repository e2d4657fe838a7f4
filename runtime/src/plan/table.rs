//! How a plan prints.

use std::fmt;

use super::Plan;
use crate::device::AnyDevice;
use crate::error::printable;
use crate::parameters::size;

/// Where some stages run, and how many of their bytes each device has, or for `None` the file.
type Row = (AnyDevice, Vec<(Option<AnyDevice>, u64)>);

impl Plan {
    /// That of each stage, and then that of the tensors that are in none.
    fn rows(&self) -> Vec<Row> {
        let Self { survey, room, layout } = self;
        let devices = (0..survey.stages.len()).map(|stage| layout.runs_on(stage, room));
        let mut rows = Vec::from_iter(devices.chain([room.home()]).map(|x| (x, Vec::new())));
        for weight in &survey.weights {
            let row = weight.owner.unwrap_or(survey.stages.len());
            add(&mut rows[row], (layout.keeps(weight, room), weight.bytes));
        }
        rows
    }
}

fn add(row: &mut Row, (place, bytes): (Option<AnyDevice>, u64)) {
    match row.1.iter_mut().find(|(known, _)| *known == place) {
        Some((_, sum)) => *sum += bytes,
        None => row.1.push((place, bytes)),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rows, mut lines) = (self.rows(), Vec::new());
        let loose = rows.pop().filter(|row| !row.1.is_empty());
        let stages = Vec::from_iter(self.places().zip(rows));
        for run in stages.chunk_by(|a, b| a.0.1 == b.0.1) {
            let mut row = (run[0].1.0, Vec::new());
            run.iter().flat_map(|(_, row)| &row.1).for_each(|&part| add(&mut row, part));
            let name = match run {
                [((first, _), _), .., ((last, _), _)] => format!("{first} to {last}"),
                _ => run[0].0.0.into(),
            };
            lines.push((printable(&name), row));
        }
        lines.extend(loose.map(|row| ("(in no stage)".into(), row)));

        let width =
            lines.iter().map(|line| line.0.chars().count()).max().unwrap_or(0).clamp(6, 120);
        writeln!(f, "{:width$}  {:8}  weights", "stages", "run on")?;
        for (name, (device, parts)) in lines {
            let parts = parts.into_iter().map(|(place, bytes)| match place {
                Some(place) => format!("{} on {place}", size(bytes)),
                None => format!("{} in the file", size(bytes)),
            });
            let parts = parts.reduce(|all, part| all + ", " + &part);
            writeln!(
                f,
                "{name:width$}  {device:8}  {}",
                parts.as_deref().unwrap_or("none of its own")
            )?;
        }
        let totals = self.room.all().map(|(device, budget)| {
            let total = self.layout.usage(device, budget, &self.survey, &self.room).total();
            format!("{} of {} on {device}", size(total), size(budget))
        });
        write!(f, "at most, while it runs: {}", Vec::from_iter(totals).join(", "))
    }
}
