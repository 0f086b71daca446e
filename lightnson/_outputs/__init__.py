"""The kinds of output. Each carries values between the user's units y and the model's units z."""
