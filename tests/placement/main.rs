//! Stages, delegation, and the policies that keep work apart. The guest runs these too.

mod delegation;
mod policies;
mod stages;
