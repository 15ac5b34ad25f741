"""One optimizer step, for any rule, any number of parameters and any device.

Each parameter has a `record.Record`. A `schedule.Schedule` lists what a step does, and an
`executor.Executor` binds records to their gradients and runs the schedule on one device.
The page "Inside a step" of the docs follows a step through these modules.
"""
