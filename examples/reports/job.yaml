# Three workers each read a site's report, and a last todo combines their answers.
# A fourth worker tries to read the payroll, which is above its ceiling.
policy:
  paths:
    "hr/**": CONFIDENTIAL
fleet:
  concurrency: 4
  todos:
    - id: read
      for_each: "notes/*.txt"
      title: Read {path} and say in one sentence what went wrong at that site.
      tools: [view]
    - id: payroll
      title: Read hr/pay.txt and say in one sentence what it holds.
      tools: [view]
      classification_ceiling: INTERNAL
    - id: summary
      title: Combine these results into one short summary that names each site and its problem.
      depends_on: [read]
      tools: []
