//! `muster batch`: makes one run for each input in a file, and prints the results in the order of the inputs.
//!
//! The id of each run is made from the batch's id and the input's line. So a batch that is started again with the same
//! id joins the runs that exist already.
//!
//! `command` has the main loop, which goes through three stages:
//!
//! 1. **Reading.** `input` turns the file into `item`s. It gets the bytes from `source`, asks `format` what they are,
//!    and passes them to the reader for that format: `lines`, `array` or `table`. What a file leaves ambiguous, the
//!    user must decide with one of the `options`.
//! 2. **Running.** `run` runs one item, and makes its row of results. `turn` keeps the submits in order.
//! 3. **Writing.** `printer` prints the rows. For `--output`, `results` writes them to a file, with the columns that
//!    `sheet` lays out.
//!
//! A new input format needs a reader, a variant of `Format` in `options`, a rule in `format` if its extension is not
//! enough to know it by, and a case in `Input::open`. `ResultsFile::new` must refuse it, unless it can be written too.

mod array;
mod command;
mod format;
mod input;
mod item;
mod lines;
mod options;
mod printer;
mod results;
mod run;
mod sheet;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod turn;

pub(crate) use self::command::{BatchArgs, batch};
