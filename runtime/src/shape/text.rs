//! Messages that the compiler puts together while it evaluates a constant.

use super::AxisSpec;

/// A message built without `format!`, which constants lack. What does not fit is left out.
#[derive(Clone, Copy)]
pub(crate) struct Text {
    bytes: [u8; 768],
    length: usize,
}

impl Text {
    pub const fn new(text: &str) -> Self {
        Self { bytes: [0; 768], length: 0 }.text(text)
    }

    pub const fn text(mut self, text: &str) -> Self {
        let free = self.bytes.split_at_mut(self.length).1;
        if let Some((place, _)) = free.split_at_mut_checked(text.len()) {
            place.copy_from_slice(text.as_bytes());
            self.length += text.len();
        }
        self
    }

    pub const fn number(self, number: i128) -> Self {
        const DIGITS: [&str; 10] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
        match number {
            ..0 => self.text("-").number(-number),
            0..10 => self.text(DIGITS[number as usize]),
            _ => self.number(number / 10).number(number % 10),
        }
    }

    pub const fn axis(self, axis: AxisSpec) -> Self {
        match axis {
            AxisSpec { name: Some(name), .. } => self.text(name),
            AxisSpec { size: Some(size), .. } => self.number(size as i128),
            _ => self.text("Dyn"),
        }
    }

    pub const fn shape(self, axes: Option<&[AxisSpec]>) -> Self {
        if let Some(axes) = axes { self.axes(axes) } else { self.text("AnyShape") }
    }

    const fn axes(mut self, axes: &[AxisSpec]) -> Self {
        self = self.text("[");
        let mut i = 0;
        while i < axes.len() {
            self = self.text(if i == 0 { "" } else { ", " });
            self = self.axis(axes[i]);
            i += 1;
        }
        self.text("]")
    }

    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.length).0) {
            Ok(text) => text,
            Err(_) => unreachable!(),
        }
    }

    #[track_caller]
    pub const fn fail(self) -> ! {
        panic!("{}", self.as_str())
    }
}

/// `axes` as they are written in `shape![..]`, for messages at run time.
pub(crate) fn describe(axes: Option<&[AxisSpec]>) -> String {
    Text::new("").shape(axes).as_str().into()
}
