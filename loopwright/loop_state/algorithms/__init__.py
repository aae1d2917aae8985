"""The steps that change what stages compute, as functions from definitions to definitions."""
