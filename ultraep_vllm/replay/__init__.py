"""Predict what balancing would gain on a trace of expert loads. It needs neither a GPU nor vLLM.

`runner.replay_trace` is the whole of `ultraep replay`, so read it first. In the order of its steps:

    options, inputs, settings     what the user asked for, the files, and the server to simulate
    made_up_traffic               stands in for a trace, if there is none
    policies, simulation          what each policy does with a batch. Ours runs the server's own code
    comparison, sampling          take the trace, or a sample of its steps, through all policies
    deployment, step_time         the server's parallelism, and the time of all in a step but the experts
    figures, caveats, result      each policy's figures, and where they may mislead
    recommendation, eplb_support  the command to run
    text_report, html_report, plans_file, progress

`live_advice` uses the same simulation for the dashboard's advice on a placement file.
"""
