//! Checks a target's name. If it gives no address to examine, that is reported as a problem.

use std::time::Duration;

use firstflight::{
    Candidate, Resolve, SystemResolver, Target,
    dns::{Found, Problem},
};
use tokio::time::timeout;

use super::report::Report;
use crate::{options::ResolverOptions, probe::Probe};

const PATIENCE: Duration = Duration::from_secs(4);
const CHECK_NAME: &str = "check the name's spelling, its A and AAAA records, and the resolver";

pub(super) async fn check(
    probe: &Probe,
    options: &ResolverOptions,
    report: &Report,
) -> Vec<Candidate> {
    let target = &probe.target;
    if let Some(address) = target.address() {
        report.ok("dns", "not needed for an IP address");
        return vec![Candidate::new(address, None)];
    }
    if !target.uses_dns_records() && !options.is_chosen() {
        return ask_system(target, report).await;
    }
    let resolver = match options.resolver() {
        Ok(resolver) => resolver.with_timeout(PATIENCE),
        Err(failure) => {
            let text = failure.message.unwrap_or_default();
            report.problem("dns", text, "name a resolver with --resolver");
            return Vec::new();
        }
    };
    let roots = probe.roots.iter().cloned();
    let resolver = roots.fold(resolver, |resolver, roots| resolver.with_roots(roots));
    let diagnosis = resolver.diagnose(target).await;
    let (found, candidates) = (diagnosis.found(), diagnosis.found().candidates());
    for problem in diagnosis.problems() {
        match problem {
            Problem::SharedAddress { address, .. } if !offers_early_data(found, address) => {}
            Problem::Alias { .. } => report.warning("dns", problem, problem.advice()),
            Problem::NoAddresses { .. } if !candidates.is_empty() => {
                report.warning("dns", problem, problem.advice());
            }
            _ => report.problem("dns", problem, problem.advice()),
        }
    }
    match candidates.len() {
        0 => report.problem("dns", "there is no address to connect to", CHECK_NAME),
        count => report.ok(
            "dns",
            format_args!(
                "addresses: {count}, good records: {}",
                found.records().len()
            ),
        ),
    }
    let candidates = candidates.into_iter();
    candidates
        .map(|found| Candidate::new(found.address, found.record))
        .collect()
}

fn offers_early_data(found: &Found, address: &std::net::SocketAddr) -> bool {
    found.records().iter().any(|record| {
        record.addresses().contains(address) && record.section(bloom_quic::VERSION).is_some()
    })
}

async fn ask_system(target: &Target, report: &Report) -> Vec<Candidate> {
    let cause = match timeout(PATIENCE, SystemResolver.resolve(target)).await {
        Ok(Ok(found)) if !found.is_empty() => {
            report.ok("dns", format_args!("addresses: {}", found.len()));
            return found;
        }
        Ok(Ok(_)) => "it has no address".to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the resolver did not answer in time".to_owned(),
    };
    let text = format!("cannot resolve {}: {cause}", target.host());
    report.problem("dns", text, CHECK_NAME);
    Vec::new()
}
