//! Compiles a template, and puts the checks of [`super::hooks`] among its instructions.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Error, Value};

use super::budget::Budget;
use super::hooks::{self, ENVIRONMENT, Operator};
use super::{json, number};

pub(super) struct Program<'a> {
    instructions: Instructions<'a>,
    has_variables: bool,
    /// Whether it may write text that goes into a value, outside any `{% set %}` or `{% filter %}` block.
    hides_captures: bool,
}

impl<'a> Program<'a> {
    pub fn template(source: &'a str) -> Result<Self, Error> {
        number::check_literals(source, false)?;
        let mut generator = CodeGenerator::new("<string>", source);
        generator.compile_stmt(&machinery::parse(source, "<string>", ENVIRONMENT.syntax().clone())?);
        Ok(Self::new(generator.finish().0))
    }

    pub fn expression(source: &'a str) -> Result<Self, Error> {
        number::check_literals(source, true)?;
        let mut generator = CodeGenerator::new("<expression>", source);
        generator.compile_expr(&machinery::parse_expr(source)?);
        Ok(Self::new(generator.finish().0))
    }

    fn new(compiled: Instructions<'a>) -> Self {
        let (mut has_variables, mut hides_captures, mut grows) = (false, false, false);
        for instruction in each(&compiled) {
            match instruction {
                Instruction::StoreLocal(_) | Instruction::SetAttr(_) => has_variables = true,
                Instruction::CallFunction("loop", _) | Instruction::PushAutoEscape => hides_captures = true,
                other => grows |= may_grow(other),
            }
        }
        let needs_checks = has_variables || grows;
        let instructions = if needs_checks { with_checks(&compiled, has_variables) } else { compiled };
        Self { instructions, has_variables, hides_captures }
    }

    pub fn evaluate(&self, budget: &Arc<Budget>) -> Result<Value, Error> {
        self.run(budget, &mut String::new())
    }

    pub fn render(&self, budget: &Arc<Budget>) -> Result<String, Error> {
        let mut text = String::new();
        if self.hides_captures {
            budget.begin_capture();
            self.run(budget, &mut text)?;
            budget.end_capture();
            budget.admit_text(text.len() as u64)?;
        } else {
            self.run(budget, &mut text)?;
        }
        Ok(text)
    }

    fn run(&self, budget: &Arc<Budget>, text: &mut String) -> Result<Value, Error> {
        budget.used().has_variables = self.has_variables;
        Ok(run(&self.instructions, Value::from_dyn_object(budget.clone()), text, AutoEscape::None)?.0)
    }
}

/// Returns the value of an expression, and the fuel that it took.
pub(super) fn run(
    instructions: &Instructions,
    variables: Value,
    text: &mut String,
    escape: AutoEscape,
) -> Result<(Value, u64), Error> {
    let (blocks, mut out) = (BTreeMap::new(), machinery::make_string_output(text));
    let (value, state) = machinery::eval(&ENVIRONMENT, instructions, variables, &blocks, &mut out, escape)?;
    Ok((value.unwrap_or_default(), state.fuel_levels().map_or(0, |(consumed, _)| consumed)))
}

/// Sets each field that could lead to another namespace to none. Only an instruction can write to a namespace.
pub(super) fn empty_namespace(namespace: &Value) {
    for (name, _) in json::fields(namespace).filter(|(_, field)| field.as_object().is_some()) {
        let mut program = Instructions::new("", "");
        program.add(Instruction::LoadConst(().into()));
        program.add(Instruction::LoadConst(namespace.clone()));
        program.add(Instruction::SetAttr(name.as_str().unwrap_or_default()));
        run(&program, ().into(), &mut String::new(), AutoEscape::None).expect("a namespace takes any field");
    }
}

fn each<'a, 's>(instructions: &'a Instructions<'s>) -> impl Iterator<Item = &'a Instruction<'s>> {
    (0..).map_while(|position| instructions.get(position))
}

/// A program with none of these only picks from its data and compares it, so it runs as it is.
fn may_grow(instruction: &Instruction) -> bool {
    match instruction {
        Instruction::ApplyFilter(name, ..) => hooks::filter_twin(name).is_some(),
        Instruction::LoadConst(value) => value.kind() == ValueKind::Iterable,
        Instruction::Add | Instruction::Mul | Instruction::StringConcat | Instruction::Slice => true,
        Instruction::UnpackLists(_) => true,
        _ => false,
    }
}

fn with_checks<'a>(compiled: &Instructions<'a>, has_variables: bool) -> Instructions<'a> {
    let mut checked = Instructions::new(compiled.name(), compiled.source());
    let mut new_positions = Vec::new();
    let mut length = 0;
    for (instruction, position) in each(compiled).zip(0..) {
        new_positions.push(length);
        // An error is explained by the part of the source that its instruction came from.
        let (span, line) = (compiled.get_span(position), compiled.get_line(position).unwrap_or(0) as u16);
        replace(instruction, has_variables, |instruction| {
            length = 1 + match span {
                Some(span) => checked.add_with_span(instruction, span),
                None => checked.add_with_line(instruction, line),
            };
        });
    }
    new_positions.push(length);
    for position in 0..length {
        if let Some(
            Instruction::Jump(target)
            | Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::Iterate(target),
        ) = checked.get_mut(position)
        {
            *target = new_positions[*target as usize];
        }
    }
    checked
}

/// Adds the instructions that stand in for one.
fn replace<'a>(instruction: &Instruction<'a>, has_variables: bool, mut add: impl FnMut(Instruction<'a>)) {
    let call = |name, arguments| Instruction::CallFunction(name, Some(arguments));
    match *instruction {
        Instruction::ApplyFilter(name, arguments, id) => {
            add(Instruction::ApplyFilter(hooks::filter_twin(name).unwrap_or(name), arguments, id));
        }
        Instruction::PerformTest(name, arguments, id) => {
            add(Instruction::PerformTest(hooks::test_twin(name).unwrap_or(name), arguments, id));
        }
        // Literal text goes through the formatter, which counts it.
        Instruction::EmitRaw(text) => {
            add(Instruction::LoadConst(text.into()));
            add(Instruction::Emit);
        }
        Instruction::BuildList(_) | Instruction::BuildTuple(_) | Instruction::BuildMap(_) if has_variables => {
            add(instruction.clone());
            add(call(hooks::BUILT, 1));
        }
        Instruction::BeginCapture(_) => {
            add(call(hooks::BEGIN_CAPTURE, 0));
            add(Instruction::DiscardTop);
            add(instruction.clone());
        }
        Instruction::EndCapture => {
            add(instruction.clone());
            add(call(hooks::END_CAPTURE, 1));
        }
        Instruction::UnpackList(_) => {
            add(call(hooks::UNPACK, 1));
            add(instruction.clone());
        }
        Instruction::UnpackLists(lists) if lists <= usize::from(u16::MAX) => {
            add(call(hooks::SPREAD, lists as u16));
            add(Instruction::UnpackLists(1));
        }
        _ => {
            add(Operator::of(instruction)
                .map_or(instruction.clone(), |operator| call(operator.twin, operator.operands)))
        }
    }
}
