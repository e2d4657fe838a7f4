//! Reads a Python pickle as data. A call in it is recorded, and never made.
//!
//! The opcodes are the binary ones of protocols 2 to 5, as Python's `pickletools` describes them.

use std::io::Read;

use rustc_hash::FxHashMap;

/// The most values that a pickle may have. A tensor takes about 20.
pub(super) const MAX_VALUES: usize = 10_000_000;

/// A position in [`Pickle::values`]. Values refer to each other by these, and may form circles.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Value {
    None,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    /// A list or a tuple.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, by its module and name.
    Global(Id, Id),
    /// The result of a call, and the keys and values that were then put in it.
    Call {
        callee: Id,
        arguments: Id,
        items: Vec<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// A built-in value that holds nothing of use, by the name of its type.
    Other(&'static str),
}

#[derive(Debug)]
pub(super) struct Pickle {
    pub values: Vec<Value>,
    pub root: Id,
}

/// Reads one pickle, and leaves `input` just after it. An error says what is wrong with it.
pub(super) fn parse(input: &mut impl Read) -> Result<Pickle, String> {
    let mut machine = Machine {
        input,
        values: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: FxHashMap::default(),
    };
    loop {
        match machine.array()? {
            [b'.'] => return Ok(Pickle { root: machine.pop()?, values: machine.values }),
            [opcode] => machine.run(opcode)?,
        }
        let Machine { values, stack, marks, memo, .. } = &machine;
        if values.len().max(stack.len()).max(marks.len()).max(memo.len()) > MAX_VALUES {
            return Err(format!("it has more than {MAX_VALUES} values"));
        }
    }
}

const ENDS: &str = "it ends too soon";
const UNDERFLOW: &str = "an instruction lacks its operands";

struct Machine<'a, R> {
    input: &'a mut R,
    values: Vec<Value>,
    stack: Vec<Id>,
    /// The heights of the stack at which the open groups start.
    marks: Vec<usize>,
    memo: FxHashMap<u64, Id>,
}

impl<R: Read> Machine<'_, R> {
    fn run(&mut self, opcode: u8) -> Result<(), String> {
        let value = match opcode {
            b'N' => Value::None,
            0x88 | 0x89 => Value::Bool(opcode == 0x88),
            b'J' => Value::Integer(i32::from_le_bytes(self.array()?).into()),
            b'K' => Value::Integer(self.unsigned(1)? as i64),
            b'M' => Value::Integer(self.unsigned(2)? as i64),
            0x8a => integer(&self.counted(1)?),
            0x8b => integer(&self.counted(4)?),
            b'G' => Value::Float(f64::from_be_bytes(self.array()?)),
            b'U' | 0x8c => text(&self.counted(1)?),
            b'T' | b'X' => text(&self.counted(4)?),
            0x8d => text(&self.counted(8)?),
            b'C' => self.counted(1).map(|_| Value::Other("bytes"))?,
            b'B' => self.counted(4).map(|_| Value::Other("bytes"))?,
            0x8e | 0x96 => self.counted(8).map(|_| Value::Other("bytes"))?,
            b']' | b')' => Value::List(Vec::new()),
            b'}' => Value::Dict(Vec::new()),
            0x8f => Value::Other("set"),
            0x85..=0x87 => Value::List(self.last(usize::from(opcode - 0x84))?),
            b'l' | b't' => Value::List(self.group()?),
            b'd' => Value::Dict(self.group()?),
            0x91 => self.group().map(|_| Value::Other("frozenset"))?,
            b'c' => Value::Global(self.line()?, self.line()?),
            0x93 => self.last(2).map(|parts| Value::Global(parts[0], parts[1]))?,
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if opcode == 0x92 { 3 } else { 2 })?;
                Value::Call { callee: parts[0], arguments: parts[1], items: Vec::new() }
            }
            b'Q' => Value::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.values.len());
        self.values.push(value);
        Ok(())
    }

    /// Runs an opcode that makes no value.
    fn rearrange(&mut self, opcode: u8) -> Result<(), String> {
        match opcode {
            // The protocol's number, and the length of a frame.
            0x80 => self.unsigned(1).map(drop),
            0x95 => self.unsigned(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            // An object's attributes are dropped, like the members of a set.
            b'0' | b'b' => self.pop().map(drop),
            b'1' | 0x90 => self.group().map(drop),
            b'2' => self.top().map(|top| self.stack.push(top)),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.unsigned(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, self.top()?);
                Ok(())
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or("it refers to a value that it lacks")?);
                Ok(())
            }
            b'a' => self.last(1).and_then(|items| self.add(items, false)),
            b'e' => self.group().and_then(|items| self.add(items, false)),
            b's' => self.last(2).and_then(|items| self.add(items, true)),
            b'u' => self.group().and_then(|items| self.add(items, true)),
            _ => Err(format!(
                "it has the instruction {opcode:#04x}, which `torch.save` does not write"
            )),
        }
    }

    /// Puts `new` in the container that is on top of the stack.
    fn add(&mut self, new: Vec<Id>, keyed: bool) -> Result<(), String> {
        let top = self.top()?;
        match (&mut self.values[top], keyed) {
            (_, true) if !new.len().is_multiple_of(2) => return Err(UNDERFLOW.into()),
            (Value::List(items), false)
            | (Value::Dict(items) | Value::Call { items, .. }, true) => items.extend(new),
            (Value::Call { .. }, false) => {}
            _ => return Err("it adds items to what is no container".into()),
        }
        Ok(())
    }

    fn top(&self) -> Result<Id, String> {
        Ok(*self.stack.last().ok_or(UNDERFLOW)?)
    }

    fn pop(&mut self) -> Result<Id, String> {
        Ok(self.stack.pop().ok_or(UNDERFLOW)?)
    }

    fn last(&mut self, count: usize) -> Result<Vec<Id>, String> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(UNDERFLOW)?))
    }

    /// The values since the last mark.
    fn group(&mut self) -> Result<Vec<Id>, String> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len());
        Ok(self.stack.split_off(start.ok_or(UNDERFLOW)?))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(|_| ENDS)?;
        Ok(bytes)
    }

    fn unsigned(&mut self, width: usize) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width]).map_err(|_| ENDS)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their number, which is `width` bytes wide. Memory grows only as they come.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>, String> {
        let (count, mut bytes) = (self.unsigned(width)?, Vec::new());
        match self.input.by_ref().take(count).read_to_end(&mut bytes) {
            Ok(read) if read as u64 == count => Ok(bytes),
            _ => Err(ENDS.into()),
        }
    }

    fn line(&mut self) -> Result<Id, String> {
        let mut bytes = Vec::new();
        while let [byte] = self.array()?
            && byte != b'\n'
        {
            bytes.push(byte);
        }
        self.values.push(text(&bytes));
        Ok(self.values.len() - 1)
    }
}

fn text(bytes: &[u8]) -> Value {
    Value::Text(String::from_utf8_lossy(bytes).into_owned())
}

/// A signed little-endian number of any length.
fn integer(bytes: &[u8]) -> Value {
    let mut wide = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 8];
    match wide.get_mut(..bytes.len()) {
        Some(low) => low.copy_from_slice(bytes),
        None => return Value::Other("int"),
    }
    Value::Integer(i64::from_le_bytes(wide))
}
