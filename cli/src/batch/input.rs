//! A batch's file, in any of the forms that people write one in.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use moonwell_storage::size;
use serde::de::{Deserializer as _, Error as _, IgnoredAny, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::lines::{Form, Line};
use crate::input;

/// Five times what OpenAI takes.
const LARGEST_INPUT: u64 = 1_000_000_000;

/// It is read several times and never held whole: to see what there is to do, and again as the work goes on.
pub struct Input {
    file: File,
    form: Form,
    longest_line: usize,
}

/// Fails once an item has taken more than is left for it.
struct Limited<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(into)?;
        let left = self.1.get().checked_sub(len).ok_or_else(|| io::Error::other("an item is too large; shorten it"))?;
        self.1.set(left);
        Ok(len)
    }
}

/// Shows each item of an array in turn.
struct Items<F>(F);

impl<'a, F: FnMut(&RawValue) -> io::Result<()>> Visitor<'a> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array of requests")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            self.0(&item).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

fn is_object(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"{") && serde_json::from_slice::<IgnoredAny>(line).is_ok()
}

fn starts_json(line: &[u8]) -> bool {
    let marks: Vec<_> = line.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(2).collect();
    matches!(&marks[..], b"[" | b"{" | b"[{" | b"[\"" | b"{\"")
}

impl Input {
    pub fn open(path: &Path, longest_line: usize) -> Result<Self> {
        let mut file = input::open(path)?;
        if !file.metadata()?.is_file() {
            // It has no name, and only its owner could open it.
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file.take(LARGEST_INPUT + 1), &mut copy)?;
            file = copy;
        }
        ensure!(file.metadata()?.len() <= LARGEST_INPUT, "it is over the limit of 1 GB; split it");
        let input = Self { file, form: Form::Requests, longest_line };
        (&input.file).rewind()?;
        let marks = BufReader::new(input::decoded(&input.file)).bytes().map_while(Result::ok);
        let mut marks = marks.filter(|byte| !byte.is_ascii_whitespace());
        let first_marks = (marks.next(), marks.next());
        drop(marks);
        let first = input.filled_lines()?.next().and_then(|(line, _)| line.ok()?);
        match first_marks {
            (Some(b'['), Some(b'{' | b'"' | b']')) => input.with_an_item_a_line(true).context("it is not a JSON array"),
            // If these are not objects that are spread over lines, each line gets an error of its own.
            (Some(b'{'), _) if first.is_some_and(|line| !is_object(&line)) => {
                Ok(input.with_an_item_a_line(false).unwrap_or(input))
            }
            _ if input
                .filled_lines()?
                .any(|(line, _)| line.is_ok_and(|line| line.is_none_or(|line| is_object(&line)))) =>
            {
                Ok(input)
            }
            _ => {
                let is_table =
                    path.extension().is_some_and(|end| ["csv", "tsv"].iter().any(|own| end.eq_ignore_ascii_case(own)));
                ensure!(
                    !is_table,
                    "its line 1 may be a heading, or have several columns; save the questions alone, as .txt"
                );
                let json = input.filled_lines()?.find(|(line, _)| matches!(line, Ok(Some(line)) if starts_json(line)));
                if let Some((_, number)) = json {
                    bail!("its line {number} starts JSON, and what is before it is not JSON; keep only one of the two");
                }
                Ok(Self { form: Form::Questions, ..input })
            }
        }
    }

    /// A copy of an array, or of objects one after another.
    fn with_an_item_a_line(&self, is_array: bool) -> Result<Self> {
        (&self.file).rewind()?;
        let left = Cell::new(self.longest_line);
        let mut json = Deserializer::from_reader(Limited(BufReader::new(input::decoded(&self.file)), &left));
        let mut copy = BufWriter::new(tempfile::tempfile()?);
        let mut write = |item: &RawValue| {
            left.set(self.longest_line);
            writeln!(copy, "{}", item.get().replace(['\r', '\n'], " "))
        };
        if is_array {
            json.deserialize_seq(Items(write)).and_then(|()| json.end())?;
        } else {
            json.into_iter::<Box<RawValue>>().try_for_each(|item| write(&item?))?;
        }
        Ok(Self { file: copy.into_inner()?, form: Form::Items, ..*self })
    }

    /// With their numbers.
    fn filled_lines(&self) -> io::Result<impl Iterator<Item = (io::Result<Option<Vec<u8>>>, usize)>> {
        (&self.file).rewind()?;
        let lines = input::lines(&self.file, self.longest_line).zip(1..);
        Ok(lines.filter(|(line, _)| !matches!(line, Ok(Some(text)) if text.trim_ascii().is_empty())))
    }

    pub fn lines(&self) -> io::Result<impl Iterator<Item = io::Result<Line>>> {
        Ok(self.filled_lines()?.map(|(text, number)| {
            let limit = size(self.longest_line as u64);
            let text = text?.ok_or_else(|| format!("it is over the limit of {limit}; shorten it, or raise --memory"));
            Ok(Line::new(self.form, number, text))
        }))
    }
}
