//! Names that existing programs rely on.

#![deny(warnings)]

use arachne_policy::{CoreId, CpuLocation, FixedPolicy, Planner, Site};

#[test]
fn site_works_as_a_type_a_path_and_a_pattern() {
    let site: Site = Site::new(1, 2);
    let Site { node, physical_core, .. } = site;
    assert_eq!(site, CpuLocation::new(node, physical_core));
    let core = CoreId::new(0);
    let planner = Planner::start_on([(core, site)], Box::new(FixedPolicy::new()), 0, 1).unwrap();
    assert_eq!(planner.plan().node_of(core), 1);
}
